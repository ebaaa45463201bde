"""Several adapters trained in one batch, beside PEFT with one at a time."""

import copy
import threading
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import multimodal
from adapting import assert_same_logits, expected_logits, prompts, tiny
from mixtures import ON_STACKS, mixture, pairs_adapter
from opweave import ArgumentError, lora
from opweave.integrations.transformers import Adapters, quantize
from opweave.ops.lora_dropout import LEVELS, add_lora_dropout
from training import (
    SQUARE,
    assert_pefts_gradients,
    loaded,
    pefts_weights,
    row_losses,
    taken_gradients,
    trainable_in_peft,
)

SLOW = pytest.mark.slow
NAMES = ["b", None, "a", "c", "b"]
DROPPING = SQUARE | {"a": SQUARE["a"] | {"lora_dropout": 0.5}}


def backward(model, adapters, names, ids):
    with adapters.use(names):
        losses = row_losses(model, ids)
    losses.sum().backward()
    return losses.detach()


def check_gradients(model, folder, configs, names, frozen=(), base=None, **options):
    base, ids = base or copy.deepcopy(model), prompts(len(names), model.device)
    adapters = loaded(model, folder, configs, frozen, base)
    backward(model, adapters, names, ids)
    assert_pefts_gradients(adapters, base, folder, names, ids, frozen, **options)
    return adapters


def test_each_adapter_follows_peft_and_is_saved_for_it(device, tmp_path):
    model, ids = tiny(device=device), prompts(len(NAMES), device)
    adapters = loaded(model, tmp_path)
    theirs = {name: trainable_in_peft(model, tmp_path / name) for name in SQUARE}
    every = [*adapters.parameters(), *(one for own in theirs.values() for one in own.parameters() if one.requires_grad)]
    optimizer = torch.optim.AdamW(every, 1e-2, eps=1e-5)
    for _ in range(3):
        losses = backward(model, adapters, NAMES, ids)
        for name, own in theirs.items():
            rows = [one == name for one in NAMES]
            (expected := row_losses(own, ids[rows])).sum().backward()
            assert_same_logits(losses[rows], expected)
        optimizer.step()
        optimizer.zero_grad()
    for name, own in theirs.items():
        expected = {key: one.cpu() for key, one in pefts_weights(own).items()}
        torch.testing.assert_close(adapters.state_dict(name), expected, rtol=0, atol=1e-4)
        adapters.save(name, tmp_path / "saved" / name)
    with adapters.use(NAMES), torch.no_grad():
        logits = model(ids).logits
    assert_same_logits(logits, expected_logits(model, [name and tmp_path / "saved" / name for name in NAMES], ids))


def test_frozen_adapters_share_the_batch(device, tmp_path):
    model, ids = tiny(device=device), prompts(len(NAMES), device)
    adapters = check_gradients(model, tmp_path, SQUARE, NAMES, frozen=["b"])
    with adapters.use(NAMES):
        logits = model(ids).logits
    assert_same_logits(logits, expected_logits(model, [name and tmp_path / name for name in NAMES], ids))


def test_an_idle_adapter_does_not_move(device, tmp_path):
    model = tiny(device=device)
    adapters = loaded(model, tmp_path)
    optimizer = torch.optim.AdamW(adapters.parameters(), 0.1, weight_decay=0.5)
    before = {name: adapters.state_dict(name) for name in "ab"}
    backward(model, adapters, ["a", None, "c", "a", "a"], prompts(5, device))
    backward(model.train(), adapters, [None], prompts(1, device))
    optimizer.step()
    assert all(one.grad is None for one in adapters.parameters("b"))
    for name, has_moved in (("a", True), ("b", False)):
        assert all(torch.equal(one, before[name][key]) != has_moved for key, one in adapters.state_dict(name).items())


def test_inference_sees_a_step_that_autograd_does_not(device, tmp_path):
    model, ids = tiny(device=device), prompts(len(NAMES), device)
    adapters, layer = loaded(model, tmp_path), model.model.layers[0].self_attn.q_proj
    x, options = model.model.embed_tokens(ids), {"max_new_tokens": 1, "output_logits": True}
    with adapters.use(NAMES):
        for infer in (
            lambda: model(ids).logits[:, -1],
            lambda: model.generate(ids, return_dict_in_generate=True, **options).logits[0],
        ):
            for one in adapters.parameters():
                one.data.mul_(1.5)
            with torch.inference_mode():
                got, of_layer = infer(), layer(x)
            assert_same_logits(got.clone(), model(ids).logits[:, -1])
            assert_same_logits(of_layer.clone(), layer(x))


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def with_torchs_checkpoints(model, **options):
    for block in model.model.layers:
        forward = block.forward
        block.forward = lambda x, forward=forward, **rest: checkpoint(partial(forward, **rest), x, **options)
    model.enable_input_require_grads()


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("way", ["transformers", "torch"])
def test_a_checkpoint_keeps_each_rows_adapter_and_dropout(device, way, is_reentrant, tmp_path):
    model, ids, calls = tiny(device=device).train(), prompts(len(NAMES), device), []
    adapters = loaded(model, tmp_path, DROPPING, frozen=["c"])
    model.enable_input_require_grads()

    def two_batches_and_one_backward():
        torch.manual_seed(1)
        loss = row_losses(model, ids).sum()
        for names in (NAMES, NAMES[::-1]):
            with adapters.use(names):
                loss = loss + row_losses(model, ids).sum()
        with adapters.use("b"):
            loss.backward(retain_graph=True)
        in_a_thread(loss.backward)
        return taken_gradients(adapters)

    expected = two_batches_and_one_backward()
    if way == "torch":
        with_torchs_checkpoints(model, use_reentrant=is_reentrant)
    else:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": is_reentrant})
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(two_batches_and_one_backward(), expected)
    assert len(calls) == 9

    with adapters.use(NAMES):
        loss = row_losses(model, ids).sum()
    adapters.load("c", tmp_path / "a")
    with pytest.raises(ArgumentError, match="'c' was unloaded or replaced before a checkpoint"):
        loss.backward()


def test_nested_reentrant_checkpoints(device, tmp_path):
    model, ids = tiny(device=device), prompts(len(NAMES), device)
    base, adapters = copy.deepcopy(model), loaded(model, tmp_path)
    for _ in range(2):
        with_torchs_checkpoints(model, use_reentrant=True)
    backward(model, adapters, NAMES, ids)
    assert_pefts_gradients(adapters, base, tmp_path, NAMES, ids)


def test_a_checkpoint_that_may_be_another_threads_is_refused(device, tmp_path):
    model, ids, losses = tiny(device=device), prompts(1, device), []
    adapters, all_alive = loaded(model, tmp_path), threading.Barrier(2)
    with_torchs_checkpoints(model, use_reentrant=False)

    def forward(name):
        with adapters.use(name):
            losses.append(row_losses(model, ids))
        all_alive.wait(60)

    (first := threading.Thread(target=forward, args=["a"])).start()
    in_a_thread(partial(forward, "b"))
    first.join()
    with pytest.raises(ArgumentError, match="several threads"):
        losses[0].backward()


def test_a_tower_trains_the_adapter_of_each_images_row(device):
    (model, batch), names = multimodal.llava((2, 0, 1)), ["a", None, "b"]
    adapters, batch = Adapters(model.to(device)), {name: one.to(device) for name, one in batch.items()}
    for name in "ab":
        adapters.create(name, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    for name, row, images in (("a", 0, [0, 1]), ("b", 2, [2])):
        with adapters.use(name):
            model(
                input_ids=batch["input_ids"][[row]], pixel_values=batch["pixel_values"][images]
            ).logits.sum().backward()
    expected = taken_gradients(adapters)
    model.train().gradient_checkpointing_enable({"use_reentrant": True})
    with adapters.use(names):
        loss = model(**batch).logits.sum()
    loss.backward()
    assert all(one.any() for one in expected)
    torch.testing.assert_close(taken_gradients(adapters), expected, rtol=1e-3, atol=1e-3)


def identity_with_dropout(device, rates):
    """A layer whose base weight is zero, and whose adapters give back their input."""
    model = torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False, device=device))
    model[0].weight.data.zero_()
    adapters = Adapters(model, rank=32)
    for name, rate in rates.items():
        adapters.create(name, r=32, lora_alpha=32, target_modules=["0"], lora_dropout=rate)
        for one in adapters.parameters(name):
            one.data.copy_(torch.eye(32))
    return model, adapters


def test_dropout_has_each_adapters_rate_and_follows_the_seed_and_the_mode(device):
    rates = {"most": 0.75, "few": 0.1, "none": 0}
    model, adapters = identity_with_dropout(device, rates)
    x = (torch.rand(3, 500, 32, device=device) + 1).requires_grad_()
    with adapters.use(list(rates)):
        torch.manual_seed(1)
        y, other = model(x), model(x)
        with torch.no_grad():
            torch.manual_seed(1)
            assert torch.equal(model(x), y) and not torch.equal(other, y)
            torch.testing.assert_close(model.eval()(x), x)
    y.sum().backward()
    for row, (name, rate) in enumerate(rates.items()):
        kept = (y[row] != 0).float()
        assert abs(kept.mean() - (1 - rate)) < 0.015
        for axis, step in ((0, 1), (1, 1), (1, 4), (1, 8)):  # neighbours are independent
            assert abs((kept * kept.roll(step, axis)).mean() - kept.mean() ** 2) < 0.006
        close = partial(torch.testing.assert_close, rtol=1e-4, atol=0)
        close(y[row], x[row] * kept / (1 - rate))
        close(x.grad[row], kept / (1 - rate))
        close(adapters.parameters(name)[0].grad[0], y[row].sum(0).expand(32, 32))


def test_dropout_saves_no_second_input(device):
    model, adapters = identity_with_dropout(device, {"half": 0.5})
    x, saved = torch.ones(1, 500, 32, device=device, requires_grad=True), []
    with adapters.use("half"), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        model(x)
    others = [one.shape for one in saved if one.shape[-1] == 32 and len(one) == 500 and one.data_ptr() != x.data_ptr()]
    assert others == [(500, 1, 32)]  # x A^T


@SLOW
def test_dropout_beside_a_base_product_of_another_library(any_form):
    x, y = torch.ones(70, 32, device=any_form), torch.ones(70, 32, device=any_form)
    eye, slots = torch.eye(32, device=any_form).expand(2, 32, 32), torch.arange(70, device=any_form) % 3 - 1
    seed, drops = torch.tensor([5], device=any_form), torch.tensor([0, LEVELS // 2], device=any_form)
    add_lora_dropout(y, x, eye, eye, lora.route(slots, 2), (32,), None, None, seed, drops)
    assert [y[slots == slot].unique().tolist() for slot in (-1, 0, 1)] == [[1], [2], [1, 3]]


@SLOW
def test_the_embedding_the_head_and_a_frozen_dora(device, tmp_path):
    ends = {"target_modules": ["embed_tokens", "lm_head"]}
    configs = {"ends": ends, "dora": ends | {"use_dora": True}}
    check_gradients(tiny(device=device), tmp_path, configs, ["ends", "dora", None], frozen=["dora"])


@SLOW
@pytest.mark.parametrize(("kind", "layer"), [("gpt2", "attn.c_proj"), ("falcon", "dense")])
def test_other_kinds_of_layer(device, kind, layer, tmp_path):
    check_gradients(tiny(kind, device), tmp_path, {"one": {"target_modules": [layer]}}, [None, "one"])


@SLOW
def test_f32_weights_beside_a_bf16_model_under_autocast(device, tmp_path):
    model, ids = tiny(device=device).bfloat16().float(), prompts(len(NAMES), device)
    base, adapters = copy.deepcopy(model), loaded(model, tmp_path)
    before = adapters.state_dict("a")
    model.bfloat16()
    with torch.autocast(device, torch.bfloat16), adapters.use(NAMES):
        loss = row_losses(model, ids).sum()
    loss.backward()
    torch.testing.assert_close(adapters.state_dict("a"), before, rtol=0, atol=0)
    assert_pefts_gradients(adapters, base, tmp_path, NAMES, ids, most_error=0.15)


def test_an_f32_model_under_autocast(device, tmp_path):
    model, ids = tiny(device=device), prompts(len(NAMES), device)
    base, adapters = copy.deepcopy(model), loaded(model, tmp_path)
    with torch.autocast(device, torch.bfloat16), adapters.use(NAMES):
        loss = row_losses(model, ids).sum()
    loss.backward()
    assert_pefts_gradients(adapters, base, tmp_path, NAMES, ids, most_error=0.15)


@SLOW
def test_a_quantized_base(device, tmp_path):
    model, base = tiny(device=device, num_hidden_layers=1), tiny(device=device, num_hidden_layers=1)
    quantize(model, "int4", group_size=32, skip=["gate_proj", "up_proj", "down_proj", "k_proj"])
    base.load_state_dict(model.state_dict())
    configs, ids = {"a": DROPPING["a"], "c": SQUARE["c"] | {"layers_to_transform": None}}, prompts(3, device)
    names = ["a", None, "c"]
    adapters = loaded(model, tmp_path, configs, base=base)
    losses = backward(model, adapters, names, ids)
    assert_pefts_gradients(adapters, base, tmp_path, names, ids)
    with adapters.use(names), torch.no_grad():
        assert torch.isclose(row_losses(model.train(), ids), losses).tolist() == [False, True, True]


def check_experts(model, folder, router, has_pairs):
    names, ids = ["both", "down", None, "both"], prompts(4, model.device)
    configs = {
        "both": ON_STACKS | {"rank_pattern": {"gate_up_proj": 6}, "alpha_pattern": {"down_proj": 3}},
        "down": {"target_modules": [], "target_parameters": ["down_proj", f"{router}.weight"]},
    }
    base, adapters = copy.deepcopy(model), loaded(model, folder, configs)
    if has_pairs:  # gate and up then have an A each in the pool
        pairs_adapter(base, folder / "pairs")
        adapters.load("pairs", folder / "pairs")
    backward(model, adapters, names, ids)
    assert_pefts_gradients(adapters, base, folder, names, ids)
    torch.optim.SGD(adapters.parameters(), 0.05).step()
    for name in configs:
        adapters.save(name, folder / name)
    with adapters.use(names), torch.no_grad():
        assert_same_logits(model(ids).logits, expected_logits(base, [name and folder / name for name in names], ids))


@SLOW
def test_experts_and_their_router(device, tmp_path):
    check_experts(mixture("qwen3_moe", device), tmp_path, "gate", has_pairs=True)


@SLOW
def test_interleaved_experts_with_biases(cuda, tmp_path):
    check_experts(mixture("gpt_oss", cuda), tmp_path, "router", has_pairs=False)


@SLOW
def test_a_compiled_model_is_one_graph_for_any_order_of_names(device, tmp_path):
    model, names, ids = tiny(device=device, num_hidden_layers=1), ["b", None, "a", "b"], prompts(4, device)
    base, adapters = copy.deepcopy(model), loaded(model, tmp_path, dict.fromkeys("ab", SQUARE["a"]))
    torch.compiler.reset()
    compiled = torch.compile(model, backend=(counter := CompileCounterWithBackend("aot_eager")))
    for order in (names, names[::-1]):
        taken_gradients(adapters)
        backward(compiled, adapters, order, ids)
        assert_pefts_gradients(adapters, base, tmp_path, order, ids)
        assert counter.frame_count == 1


def test_the_adapters_move_with_the_model(cuda, tmp_path):
    model, ids = tiny(), prompts(len(NAMES), cuda)
    adapters = loaded(model, tmp_path)
    backward(model.to(cuda), adapters, NAMES, ids)
    assert_pefts_gradients(adapters, copy.deepcopy(model), tmp_path, NAMES, ids)


def test_a_step_never_waits_for_the_gpu(cuda, tmp_path):
    model, ids = tiny(device=cuda).train(), prompts(len(NAMES), cuda)
    adapters, attention = loaded(model, tmp_path, DROPPING, frozen=["c"]), model.model.layers[0].self_attn
    x = model.model.embed_tokens(ids)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            with adapters.use(NAMES):
                attention.q_proj(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_graph_replays_the_latest_weights(cuda, tmp_path):
    model = tiny(device=cuda)
    adapters, layer = loaded(model, tmp_path), model.model.layers[0].self_attn.q_proj
    x, graph = torch.randn(len(NAMES), 3, 32, device=cuda), torch.cuda.CUDAGraph()
    with adapters.use(NAMES), torch.no_grad():
        model(prompts(len(NAMES), cuda, 3))
        with torch.cuda.graph(graph):
            y = layer(x)
    for one in adapters.parameters():
        one.data.mul_(2)
    with adapters.use(NAMES):
        graph.replay()
        assert_same_logits(y, layer(x))
