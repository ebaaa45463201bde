"""The built-in ops' derived gradients, beside torch's autograd in float64."""

import pytest
import torch
from torch.nn import functional

import opweave as ow
from differentiated import assert_same_gradients, leaves
from helpers import indices
from opweave import lora, moe, quant
from quantized import known_weight

pytestmark = pytest.mark.filterwarnings("ignore::opweave.SlowKernelWarning")
SLOTS, SLICES, R = [2, -1, 0, 2, 1, -1, 0], (16, 8), 4


def lora_term(x, a, b, ranks, scales, lora_bias=None):
    """For each row and column, and where an adapter applies. `ranks` and `scales` are [L, S]."""
    slots, terms, applies = torch.tensor(SLOTS), [], []
    biases = (torch.zeros(3, sum(SLICES)) if lora_bias is None else lora_bias).split(SLICES, 1)
    for s, (own_a, own_b, bias) in enumerate(zip(a.split(R, 1), b.split(SLICES, 1), biases)):
        h = torch.einsum("tk,trk->tr", x, own_a[slots]) * (torch.arange(R) < ranks[slots, s, None])
        terms.append((torch.einsum("tr,tnr->tn", h, own_b[slots]) + bias[slots]) * scales[slots, s, None])
        applies.append(((slots >= 0) & (ranks[slots, s] > 0))[:, None].expand_as(terms[-1]))
    return torch.cat(terms, 1) * torch.cat(applies, 1), torch.cat(applies, 1)


def add_lora_with_everything(device):
    def ours(y, x, a, other_a, b, other_b, scales, ranks):
        pool = (a, other_a), (b[:, None], other_b[:, None]), indices(SLOTS, device)
        lora.add_lora(y := y * 2, x, *pool, ranks=ranks, scales=scales)
        return y

    def theirs(y, x, a, other_a, b, other_b, scales, ranks):
        pool = torch.cat([a, other_a], 1), torch.cat([b, other_b], 1)
        return y * 2 + lora_term(x, *pool, ranks, scales[:, None].expand(3, 2))[0]

    given = leaves(device, (7, 24), (7, 32), (3, R, 32), (3, R, 32), (3, 16, R), (3, 8, R), 3)
    assert_same_gradients(ours, theirs, [*given, indices([[4, 2], [0, 3], [1, 0]], device)])


def test_add_lora_with_tuples_ranks_scales_and_rows_without_an_adapter(evaluated):
    add_lora_with_everything(evaluated)


@pytest.mark.parametrize("kind", ["dense", "int4 act-order", "fp8 blocks"])
def test_lora_linear_with_doras_scales_and_both_biases(evaluated, kind):
    weight, dense = (None, None) if kind == "dense" else known_weight(kind, evaluated, 128, 24)

    def ours(x, a, b, bias, scales, column_scales, lora_bias, ranks, own=weight):
        vectors = {"bias": bias, "scales": scales, "column_scales": column_scales, "lora_bias": lora_bias}
        return lora.lora_linear(x, own, a, b, indices(SLOTS, evaluated), slices=SLICES, ranks=ranks, **vectors)

    def theirs(x, a, b, bias, scales, column_scales, lora_bias, ranks, own=dense):
        base, (term, applies) = x @ own.T, lora_term(x, a, b, ranks, scales, lora_bias)
        return torch.where(applies, (base + term) * column_scales[SLOTS], base) + bias

    given = leaves(evaluated, (7, 128), (3, 2 * R, 128), (3, 24, R), 24, (3, 2), (3, 24), (3, 24))
    given += [indices([[4, 2], [0, 3], [1, 0]], evaluated), *leaves(evaluated, (24, 128)) * (kind == "dense")]
    assert_same_gradients(ours, theirs, given)


@pytest.mark.parametrize("kind", ["int2", "int4", "int4 act-order", "int8 rows", "fp8 blocks", "mxfp4", "nvfp4", "nf4"])
def test_a_quantized_weight(evaluated, kind):
    weight, dense = known_weight(kind, evaluated, 128, 32)
    assert_same_gradients(
        lambda x, bias: quant.linear(x, weight, bias),
        lambda x, bias: x @ dense.T + bias,
        leaves(evaluated, (2, 3, 128), 32),
    )


@pytest.mark.parametrize(("kind", "activations"), [("int8 rows", "int8"), ("fp8 rows", "fp8"), ("fp8 blocks", "fp8")])
def test_quantized_activations_pass_a_gradient_straight_through(evaluated, kind, activations):
    weight, dense = known_weight(kind, evaluated, 256, 24)
    given = leaves(evaluated, (7, 256), (3, 2 * R, 256), (3, 24, R))
    assert_same_gradients(lambda x: quant.linear(x, weight, activations=activations), lambda x: x @ dense.T, given[:1])
    if activations == "fp8":
        assert_same_gradients(
            lambda x, a, b: lora.lora_linear(
                x, weight, a, b, indices(SLOTS, evaluated), slices=SLICES, activations="fp8"
            ),
            lambda x, a, b: x @ dense.T + lora_term(x, a, b, torch.full((3, 2), R), torch.ones(3, 2))[0],
            given,
        )


@pytest.mark.parametrize(
    "options",
    [{}, {"renormalize": False}, {"scoring": "sigmoid", "groups": 4, "top_groups": 2}],
    ids=["softmax", "not renormalized", "in groups"],
)
def test_the_routers_weights(evaluated, options):
    (logits,) = leaves(evaluated, (5, 8))
    options = options | ({"bias": torch.randn(8, device=evaluated)} if "groups" in options else {})
    ids = moe.top_k(logits.detach(), 3, **options)[1].cpu()

    def theirs(logits):
        chosen = (logits.sigmoid() if "scoring" in options else logits.softmax(1)).gather(1, ids)
        return chosen / chosen.sum(1, keepdim=True) if options.get("renormalize", True) else chosen

    assert_same_gradients(lambda logits: moe.top_k(logits, 3, **options)[0], theirs, [logits])


IDS = torch.tensor([[0, 2], [1, -1], [2, 1], [0, 1], [-1, -1], [2, 0], [1, 2]])
ACTIVATIONS = {
    "silu": lambda both: functional.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1],
    "gelu_tanh": lambda both: functional.gelu(both.chunk(2, -1)[0], approximate="tanh") * both.chunk(2, -1)[1],
    "relu2": lambda up: up.relu() ** 2,
    "swigluoai": lambda both: (
        (gate := both[..., ::2].clamp(max=0.5)) * torch.sigmoid(1.702 * gate) * (both[..., 1::2].clamp(-0.5, 0.5) + 1)
    ),
}


def mixture(x, shares, gate_up, down, activation="silu", biases=(0, 0), rounded=lambda rows: rows):
    """The weights are those of each token and choice."""
    hidden = ACTIVATIONS[activation](torch.einsum("tk,tjnk->tjn", rounded(x), gate_up) + biases[0])
    return ((torch.einsum("tjk,tjnk->tjn", rounded(hidden), down) + biases[1]) * (shares * (IDS >= 0))[..., None]).sum(
        1
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_experts_with_biases(evaluated, activation):
    def ours(x, shares, gate_up, down, first, second):
        options = {"activation": activation, "gate_up_bias": first, "down_bias": second, "limit": 0.5}
        return moe.experts(x, gate_up, down, IDS.to(evaluated), shares, **options)

    def theirs(x, shares, gate_up, down, first, second):
        return mixture(x, shares, gate_up[IDS], down[IDS], activation, (first[IDS], second[IDS]))

    up = 16 if activation == "relu2" else 32
    assert_same_gradients(ours, theirs, leaves(evaluated, (7, 24), (7, 2), (3, up, 24), (3, 24, 16), (3, up), (3, 24)))


@pytest.mark.parametrize("scheme", ["dense", "int4"])
def test_experts_with_an_adapter_for_each_token(evaluated, scheme):
    """Gate and up have As of their own, and all experts share the B of down."""
    stacks = torch.randn(3, 64, 32, device=evaluated) / 6, torch.randn(3, 32, 32, device=evaluated) / 6
    stacks = stacks if scheme == "dense" else [quant.QuantWeight.quantize(one, scheme, group_size=32) for one in stacks]
    dense = [(one if scheme == "dense" else one.dequantize()).cpu().double() for one in stacks]

    def ours(x, shares, a, b, down_a, down_b, scales, ranks):
        pool = moe.ExpertLora(a, b, down_a, down_b, indices(SLOTS, evaluated), ranks, scales)
        return moe.experts(x, *stacks, IDS.to(evaluated), shares, lora=pool)

    def theirs(x, shares, a, b, down_a, down_b, scales, ranks):
        used, slots = (
            ((torch.arange(R) < ranks[:, None]) * scales[:, None])[:, None, None],
            torch.tensor(SLOTS)[:, None],
        )
        deltas = torch.cat([(b * used) @ a for a, b in zip(a.chunk(2, 2), b.chunk(2, 2))], 2), (down_b * used) @ down_a
        each = (base[IDS] + delta[slots, IDS] * (slots >= 0)[..., None, None] for base, delta in zip(dense, deltas))
        return mixture(x, shares, *each)

    given = leaves(evaluated, (7, 32), (7, 2), (3, 3, 2 * R, 32), (3, 3, 64, R), (3, 3, R, 32), (3, 1, 32, R), 3)
    assert_same_gradients(ours, theirs, [*given, indices([4, 0, 3], evaluated)])


def test_experts_with_quantized_activations(evaluated):
    def rounded(rows):
        scale = rows.abs().amax(-1, keepdim=True) / 448
        return rows + ((rows / scale).to(torch.float8_e4m3fn).double() * scale - rows).detach()

    stacks = [quant.QuantWeight.quantize(torch.randn(3, n, 128, device=evaluated) / 9, "fp8") for n in (256, 128)]
    dense = [one.dequantize().cpu().double()[IDS] for one in stacks]
    assert_same_gradients(
        lambda x, shares: moe.experts(x, *stacks, IDS.to(evaluated), shares, activations="fp8"),
        lambda x, shares: mixture(x, shares, *dense, rounded=rounded),
        leaves(evaluated, (7, 128), (7, 2)),
        most_error=2e-3,  # a code of the hidden rows may round the other way
    )


@pytest.mark.slow
def test_add_loras_kernels_on_a_cpu(cpu):
    add_lora_with_everything(cpu)


def test_codes_and_hashes_have_no_gradient(evaluated):
    (x,) = leaves(evaluated, (3, 32))
    codes, scales = quant.quantize_fp8(x)
    assert scales.requires_grad and not codes.requires_grad
    assert not any(one.requires_grad for one in quant.quantize_mxfp4(x))


def test_a_learned_scale_of_integer_codes_is_refused():
    @ow.op
    def rounded(x: ow.In = ow.f32[4], scale: ow.In = ow.f32[1]):
        y = ow.empty(ow.f32[4])
        for t in ow.span(4):
            y[t] = ow.cast(ow.i8, ow.rint(x[t] / scale[0])) * scale[0]
        return y

    with pytest.raises(ow.SpecError, match="both a value that is rounded to integers and its scale"):
        rounded(*leaves("cpu", 4, 1))
