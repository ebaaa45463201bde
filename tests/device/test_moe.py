"""`opweave.moe`, against a loop over tokens and against transformers' own models."""

import dataclasses

import pytest
import torch
import transformers
from torch.nn import functional

import opweave as ow
import opweave.integrations.transformers
from helpers import assert_exact, indices, integers, slow_unless
from opweave import lora, moe

E, H, INNER, L, R = 4, 48, 24, 2, 8
ACTIVATIONS = {
    "silu": lambda both: functional.silu(both[:INNER]) * both[INNER:],
    "gelu": lambda both: functional.gelu(both[:INNER]) * both[INNER:],
    "gelu_tanh": lambda both: functional.gelu(both[:INNER], approximate="tanh") * both[INNER:],
    "relu2": lambda up: up.relu() ** 2,
    "swigluoai": lambda both: (
        (gate := both[::2].clamp(max=1)) * torch.sigmoid(1.702 * gate) * (both[1::2].clamp(-1, 1) + 1)
    ),
}


def random(device, *shape, dtype=torch.float32):
    return (torch.randn(shape) * shape[-1] ** -0.5).to(device, dtype)


def layer(device, tokens=7, dtype=torch.float32, up=2 * INNER):
    ids = torch.rand(tokens, E).argsort(1)[:, :2].to(device)
    weights = random(device, E, up, H, dtype=dtype), random(device, E, H, INNER, dtype=dtype)
    return torch.randn(tokens, H).to(device, dtype), *weights, ids, torch.rand(tokens, 2, device=device)


def by_tokens(x, gate_up, down, ids, weights, activation="silu", biases=(0, 0), deltas=lambda t, e: (0, 0)):
    y = torch.zeros_like(x, dtype=torch.float64)
    for t, j in (ids >= 0).nonzero().tolist():
        e = int(ids[t, j])
        first, second = (one[e].double() + delta for one, delta in zip((gate_up, down), deltas(t, e)))
        before, after = (bias[e] if torch.is_tensor(bias) else 0 for bias in biases)
        y[t] += weights[t, j] * (second @ ACTIVATIONS[activation](first @ x[t].double() + before) + after)
    return y


def assert_close(got, wanted):
    assert (got - wanted).norm() <= (1e-5 if got.dtype == torch.float32 else 1e-2) * wanted.norm()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_with_biases(device, activation):
    given = layer(device, up=(up := INNER * (1 if activation == "relu2" else 2)))
    biases = random(device, E, up), random(device, E, H)
    got = moe.experts(*given, activation=activation, gate_up_bias=biases[0], down_bias=biases[1], limit=1.0)
    assert_close(got, by_tokens(*given, activation, biases))


def test_all_tokens_choose_the_same_experts(any_form):
    *given, ids, weights = layer(any_form, 300, torch.bfloat16)
    ids = ids[:1].repeat(300, 1)
    assert_close(moe.experts(*given, ids, weights), by_tokens(*given, ids, weights))


def test_remote_experts_add_nothing(device):
    x, gate_up, down, _, weights = layer(device, 3)
    ids, places = indices([[1, 0], [0, 2], [3, -1]], device), indices([-1, 0, -1, 1], device)
    weights[1] = torch.nan
    got = moe.experts(x, gate_up[1::2], down[1::2], ids, weights, expert_map=places)
    assert_close(got, by_tokens(x, gate_up, down, torch.where(ids % 2 == 1, ids, -1), weights))
    assert not got[1].any()


FORMS = "two As", "tuples", "one A", "shared", "shared tuples", "interleaved"


@pytest.mark.parametrize("form", [slow_unless(form in ("two As", "shared"), form) for form in FORMS])
def test_each_token_has_its_own_adapter(device, form):
    given, slots = layer(device, 6), indices([-1, 0, 1, 1, 0, -1], device)
    own, parts = 1 if "shared" in form else E, 1 if form == "one A" else 2
    shapes = (own, parts * R, H), (E, 2 * INNER, R), (E, R, INNER), (own, H, R)
    a, b, down_a, down_b = pool = [random(device, L, *shape) for shape in shapes]
    ranks, scales = indices([R, 3], device), torch.tensor([0.5, 2], device=device)
    activation = "swigluoai" if form == "interleaved" else "silu"

    def deltas(t, e):
        if (l := int(slots[t])) < 0:
            return 0, 0
        rank, rows = int(ranks[l]), torch.arange(2 * INNER, device=device)
        own_a = a[l, e % own].view(parts, R, H)[(rows if form == "interleaved" else rows // INNER) % parts, :rank]
        first = (b[l, e, :, :rank, None] * own_a).sum(1)
        return scales[l] * first, scales[l] * down_b[l, e % own, :, :rank] @ down_a[l, e, :rank]

    if "tuples" in form:
        pool[:2] = (tuple(part.contiguous() for part in one.chunk(2, 2)) for one in pool[:2])
    adapters = moe.ExpertLora(*pool, slots if form == "one A" else lora.route(slots, L), ranks, scales)
    got = moe.experts(*given, lora=adapters, activation=activation, limit=1.0)
    assert_close(got, by_tokens(*given, activation, deltas=deltas))


def test_a_tokens_bits_do_not_depend_on_its_batch(device):
    x, gate_up, down, ids, weights = layer(device, 70, torch.bfloat16)
    with ow.batch_invariant():
        whole = moe.experts(x, gate_up, down, ids, weights)
        assert torch.equal(whole[:1], moe.experts(x[:1], gate_up, down, ids[:1], weights[:1]))


def test_bad_arguments_are_named(cpu):
    x, gate_up, down, ids, weights = given = layer(cpu)
    with pytest.raises(ow.ArgumentError, match=r"activation is 'swish'.*silu"):
        moe.experts(*given, activation="swish")
    with pytest.raises(ow.ArgumentError, match="UP"):
        moe.experts(*given, activation="relu2")
    with pytest.raises(ow.ArgumentError, match="down"):
        moe.experts(x, gate_up, down.mT, ids, weights)
    with pytest.raises(ow.BadValueError, match=r"ids\[0, 0\] is 9"):
        moe.experts(x, gate_up, down, torch.full_like(ids, 9), weights)
    shapes = (E, R, H), (E, 2 * INNER, R), (E, R, INNER), (E, H, R)
    pool = moe.ExpertLora(*(integers(L, *shape, dtype=torch.float32) for shape in shapes), indices([0] * 7))
    with pytest.raises(ow.ArgumentError, match="down_a"):
        moe.experts(*given, lora=dataclasses.replace(pool, down_a=pool.down_a[:, :3]))


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(("scoring", "has_bias"), [("softmax", False), ("softmax", True), ("sigmoid", False)])
def test_a_routers_choice(device, scoring, renormalize, has_bias):
    logits, bias = torch.randn(9, 40, device=device), torch.randn(40, device=device) / 20
    scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    weights, ids = moe.top_k(logits, 3, scoring=scoring, renormalize=renormalize, bias=bias if has_bias else None)
    assert_exact(ids, (scores + bias * has_bias).topk(3).indices)
    wanted = scores.gather(1, ids)
    torch.testing.assert_close(weights, wanted / wanted.sum(1, True) if renormalize else wanted)


def test_deepseeks_router(any_form):
    config = transformers.DeepseekV3Config(hidden_size=64, n_routed_experts=64, routed_scaling_factor=1.0)
    router = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3TopkRouter(config).requires_grad_(False)
    router.weight.copy_(torch.eye(64))
    bias = router.e_score_correction_bias.normal_(std=0.2).to(any_form)
    logits, wanted, chosen = router(torch.randn(20, 64))
    weights, ids = moe.top_k(logits.to(any_form), 8, scoring="sigmoid", bias=bias, groups=8, top_groups=4)
    spread = torch.zeros(20, 64)
    torch.testing.assert_close(spread.scatter(1, ids.cpu(), weights.cpu()), spread.scatter(1, chosen, wanted))


def test_without_a_bias_a_group_counts_by_its_best(device):
    logits = torch.tensor([[3.0, 3, 4, -9, 0, 0], [torch.nan] * 6], device=device)
    assert moe.top_k(logits, 2, groups=3, top_groups=1)[1].tolist() == [[2, 3], [0, 1]]
    for counts in ({"groups": 4, "top_groups": 2}, {"groups": 6, "top_groups": 1}, {"groups": 2}):
        with pytest.raises(ow.ArgumentError, match=r"(?i)groups"):
            moe.top_k(logits, 2, **counts)


SMALL = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.5,
}  # fmt: skip
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
    "deepseek_v3": {
        "n_routed_experts": 4, "moe_intermediate_size": 24, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1,
        "q_lora_rank": 8, "kv_lora_rank": 8,
    },
}  # fmt: skip


def tiny(kind, device, **settings):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **MODELS[kind], **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="opweave")
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_()
    return model.to(device).eval()


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_gives_its_own_logits(device, kind, monkeypatch):
    model, words, calls = tiny(kind, device), torch.randint(50, (2, 5), device=device), []
    monkeypatch.setattr(
        moe, "experts", lambda *given, real=moe.experts, **more: calls.append(1) or real(*given, **more)
    )
    got = model(words).logits
    model.set_experts_implementation("eager")
    torch.testing.assert_close(got, model(words).logits, rtol=1e-3, atol=1e-3)
    assert len(calls) == 1


def test_a_models_unknown_activation_is_refused(cpu):
    with pytest.raises(ow.ArgumentError, match="MixtralExperts's activation is none of"):
        tiny("mixtral", cpu, hidden_act="mish")(torch.zeros(1, 2, dtype=torch.long))


def test_a_models_experts_compile_whole(cpu):
    experts, (x, *_, ids, weights) = tiny("mixtral", cpu).model.layers[0].mlp.experts, layer(cpu)
    got = torch.compile(experts, fullgraph=True, backend="aot_eager")(x[:, :32], ids, weights)
    assert_close(got, by_tokens(x[:, :32], experts.gate_up_proj, experts.down_proj, ids, weights))
