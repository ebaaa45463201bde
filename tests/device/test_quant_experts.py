"""`moe.experts` on stacks of quantized experts, against a loop over tokens on values that are known."""

import pytest
import torch

import opweave as ow
import quantized
from helpers import indices
from opweave import lora, moe, quant
from opweave.quant import QuantWeight

E, H, INNER, L, R = 4, 256, 128, 2, 8


def known(kind, device, columns, depth, experts=E):
    """A stack, and its values in float64."""
    if kind == "dense":
        dense = torch.randint(-4, 5, (experts, columns, depth)).double()
        return dense.to(device, torch.bfloat16), dense
    matrices, values = zip(*(quantized.known_weight(kind, device, depth, columns) for _ in range(experts)))
    return QuantWeight.stack(matrices), torch.stack(values)


def layer(device, kinds, tokens=7, inner=INNER):
    """The arguments, and the two weights' values."""
    (gate_up, first), (down, second) = known(kinds[0], device, 2 * inner, H), known(kinds[1], device, H, inner)
    x, ids = (torch.randn(tokens, H) / 64).bfloat16(), torch.rand(tokens, E).argsort(1)[:, :2]
    return (x.to(device), gate_up, down, ids.to(device), torch.rand(tokens, 2, device=device)), (first, second)


def silu(both):
    gate, up = both.chunk(2)
    return gate * gate.sigmoid() * up


def by_tokens(given, values, added=lambda *_: 0, rounded=lambda row: row, activation=silu):
    """`added(product, token, expert, row)` joins that product."""
    x, ids, weights = (given[at].cpu() for at in (0, 3, 4))
    y = torch.zeros_like(x, dtype=torch.float64)
    for t, j in (ids >= 0).nonzero().tolist():
        e, row = int(ids[t, j]), x[t].double()
        row = activation(values[0][e] @ rounded(row) + added(0, t, e, row))
        y[t] += weights[t, j] * (values[1][e] @ rounded(row) + added(1, t, e, row))
    return y


def error(got, wanted):
    return float((got.cpu() - wanted).norm() / wanted.norm())


def adapters(device, tokens):
    """A pool whose deltas are about as large as the products, and what it adds to them."""
    shapes = (2 * R, H), (2 * INNER, R), (R, INNER), (H, R)
    pool = [torch.randn(L, E, *shape).bfloat16() for shape in shapes]
    slots, ranks, scales = torch.arange(tokens) % 3 - 1, [R, 3], [0.5, 2.0]

    def added(product, t, e, row):
        if (l := int(slots[t])) < 0:
            return 0
        a, b = (one[l, e].double().chunk(2 - product) for one in pool[2 * product : 2 * product + 2])
        return scales[l] * torch.cat([up[:, : ranks[l]] @ (down[: ranks[l]] @ row) for down, up in zip(a, b)])

    tables = lora.route(slots.to(device), L), indices(ranks, device), torch.tensor(scales, device=device)
    return moe.ExpertLora(*(one.to(device) for one in pool), *tables), added


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "kinds",
    [("int4", "fp8 blocks"), slow(("fp8 rows", "int2")), slow(("dense", "int4")), slow(("int8 rows", "dense"))],
    ids="+".join,
)
def test_each_weight_has_its_own_scheme(device, kinds):
    given, values = layer(device, kinds)
    assert error(moe.experts(*given), by_tokens(given, values)) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [7, 300])
def test_nvfp4_and_nf4(device, tokens):
    given, values = layer(device, ("nvfp4", "nf4"), tokens)
    assert error(moe.experts(*given), by_tokens(given, values)) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int4", "fp8 blocks", "mxfp4"])
def test_many_tokens_in_the_gpu_forms(gpu_form, kind):
    given, values = layer(gpu_form, (kind, kind), 300)
    assert error(moe.experts(*given), by_tokens(given, values)) < 1e-2


@pytest.mark.slow
def test_an_inner_width_that_ends_inside_a_word_and_a_group(device):
    given, values = layer(device, ("int4", "int4"), inner=76)
    assert error(moe.experts(*given), by_tokens(given, values)) < 1e-2


@pytest.mark.slow
def test_gpt_oss_on_a_shard(device):
    (x, gate_up, down, ids, weights), values = layer(device, ("mxfp4", "mxfp4"), inner=96)
    biases, places = [torch.randn(E, width).bfloat16() for width in (192, H)], indices([-1, 2, 0, -1, 3, 1], device)

    def clamped(both):
        gate = both[::2].clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (both[1::2].clamp(-7, 7) + 1)

    options = {"gate_up_bias": biases[0].to(device), "down_bias": biases[1].to(device), "expert_map": places}
    got = moe.experts(x, gate_up, down, ids + 2, weights, activation="swigluoai", **options)
    local = x, None, None, places[ids + 2], weights
    assert error(got, by_tokens(local, values, lambda at, _, e, __: biases[at][e], activation=clamped)) < 1e-2


@pytest.mark.parametrize("kind", ["int4", slow("fp8 blocks"), slow("mxfp4")])
def test_each_token_has_its_own_adapter(device, kind):
    (given, values), (pool, added) = layer(device, (kind, kind)), adapters(device, 7)
    wanted = by_tokens(given, values, added)
    assert error(moe.experts(*given, lora=pool), wanted) < 1e-2 < 0.1 * error(by_tokens(given, values), wanted)


def in_fp8(row):
    groups = row.bfloat16().float().view(-1, 128)
    scales = groups.abs().amax(1, keepdim=True) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "has_lora"), [("fp8 blocks", False), ("fp8 blocks", True), ("fp8 rows", False)])
def test_activations_are_quantized_first(device, kind, has_lora):
    given, values = layer(device, (kind, kind), 40)
    pool, added = adapters(device, 40) if has_lora else (None, lambda *_: 0)
    got = moe.experts(*given, lora=pool, activations="fp8")
    # A value that a rounding moves across a tie of FP8 takes a whole step, so the two cannot agree closely.
    assert (
        error(got, by_tokens(given, values, added, in_fp8)) < 0.7 * error(got, by_tokens(given, values, added)) < 0.05
    )


def test_fp8_stays_the_callers(device):
    (x, *_, ids, weights), _ = layer(device, ("dense", "dense"))
    made = [
        quantized.stacked([quantized.fp8(depth, columns, (128, 128)) for _ in range(E)])
        for columns, depth in ((2 * INNER, H), (H, INNER))
    ]
    own = [{name: one.to(device) for name, one in tensors.items()} for tensors, _ in made]
    given = x, *(QuantWeight.from_fp8(**one, block_size=(128, 128)).to(device) for one in own), ids, weights
    own[0]["scale"][1] *= 2
    own[1]["weight"].view(torch.uint8)[2] ^= 128
    values = [dense for _, dense in made]
    values[0][1] *= 2
    values[1][2] *= -1
    wanted = by_tokens(given, values)  # which waits for those changes
    assert error(moe.experts(*given), wanted) < 1e-2


@pytest.mark.slow
def test_a_call_compiles_whole(device):
    given, _ = layer(device, ("int4", "fp8 blocks"))
    compiled = torch.compile(moe.experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*given), moe.experts(*given))
    given, (pool, _) = layer(device, ("mxfp4", "mxfp4"))[0], adapters(device, 7)
    assert torch.equal(compiled(*given, lora=pool), moe.experts(*given, lora=pool))


@pytest.mark.slow
def test_a_tokens_bits_do_not_depend_on_its_batch(device):
    (x, gate_up, down, ids, weights), _ = layer(device, ("int4", "int4"), 70)
    with ow.batch_invariant():
        whole = moe.experts(x, gate_up, down, ids, weights)
        assert torch.equal(whole[:1], moe.experts(x[:1], gate_up, down, ids[:1], weights[:1]))


@pytest.mark.parametrize("kind", ["int4", "fp8 blocks", "mxfp4"])
def test_a_call_makes_no_dense_copy_and_can_be_captured(cuda, kind):
    given, values = layer(cuda, (kind, kind))
    moe.experts(*given)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    moe.experts(*given)
    assert torch.cuda.max_memory_allocated() - before < 2 * values[0][0].numel()  # one expert's gate_up in bf16
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = moe.experts(*given)
    given[0].neg_()
    given[3].copy_((given[3] + 1) % E)
    graph.replay()
    assert error(y, by_tokens(given, values)) < 1e-2


def test_bad_arguments_are_named(cpu):
    (x, gate_up, down, ids, weights), _ = layer(cpu, ("int4", "fp8 blocks"))
    calls = {
        "gate_up is one matrix": (x, quantized.known_weight("int4", cpu)[0], down),
        r"down_\w+ .*expected E = 4": (x, gate_up, known("int4", cpu, H, INNER, 3)[0]),
        r"gate_up_depth .*expected H = 255": (x[:, :-1], gate_up, down),
        "INNER = 127": (x, gate_up, known("int4", cpu, H, INNER - 1)[0]),
    }
    for message, given in calls.items():
        with pytest.raises(ow.ArgumentError, match=message):
            moe.experts(*given, ids, weights)
    for activations, message in (("fp8", "gate_up is int4 and down is fp8"), ("int8", "activations is 'int8'")):
        with pytest.raises(ow.ArgumentError, match=message):
            moe.experts(x, gate_up, down, ids, weights, activations=activations)
    with pytest.raises(ow.ArgumentError, match="linear: the weight is a stack of experts"):
        quant.linear(x, gate_up)
    for options in ({}, {"activations": "fp8"}):
        with pytest.raises(ow.ArgumentError, match="lora_linear: the weight is a stack of experts"):
            lora.lora_linear(x[:, :INNER], down, x[None], x[None], ids[:, 0], **options)
