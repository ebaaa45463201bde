"""Products whose left operand lies along its rows, and keys on the summed axis."""

import pytest
import torch

import opweave as ow
from across import F, K, N, T, added_by_key, added_by_segment, keyed_inputs, keyed_oracle, masked_by_key, outer_sum
from helpers import assert_exact, indices, integers
from opweave import lora, moe, quant
from opweave.codegen.target import TARGETS
from opweave.ops.quant_weights import LINEAR
from opweave.runtime.binding import bind
from opweave.runtime.op import overriding, program_for
from opweave.runtime.training import constants
from opweave.schedules.choices import Choice
from opweave.schedules.contraction.transposed import TransposedConfig
from opweave.testing import Case, training_cases
from products import named
from routed import keyed_with

# Between them: staged results, strips, a split depth, fewer rows than a panel, and several panels of either operand.
CONFIGS = [
    TransposedConfig(256, 2, 1, 64, 3, 1, 1),
    TransposedConfig(128, 2, 2, 64, 3, 1, 1),
    TransposedConfig(64, 1, 2, 128, 2, 2, 1),
    TransposedConfig(16, 1, 1, 64, 6, 4, 1),
    TransposedConfig(32, 2, 1, 128, 4, 1, 1),
]
MULTICAST = [TransposedConfig(256, 2, 1, 64, 3, 1, 2), TransposedConfig(128, 2, 2, 64, 3, 1, 1, stack=2)]


@pytest.mark.parametrize("config", CONFIGS, ids=named)
def test_each_config_with_a_key(few_processors, config):
    given = keyed_inputs(few_processors, 700, 328, 392)
    with keyed_with(added_by_key, given, config):
        assert_exact(added_by_key(*given), keyed_oracle(*given))


@pytest.mark.parametrize("config", CONFIGS + MULTICAST, ids=named)
def test_each_config_without_a_key(few_processors, config):
    dy, x, *_ = keyed_inputs(few_processors, 700, 328, 392)
    dy = dy[:, 0].nan_to_num()
    with keyed_with(outer_sum, [dy, x], config):
        assert_exact(outer_sum(dy, x), dy.double().T @ x.double())


@pytest.mark.parametrize("op", [added_by_key, masked_by_key], ids=lambda op: op.__name__)
def test_a_key_on_the_summed_axis(any_form, op):
    for tokens in (70, 0):
        given = keyed_inputs(any_form, tokens, 24, 72)
        assert_exact(op(*given), keyed_oracle(*given))


def test_segments_on_the_summed_axis(gpu_form):
    dy, x, dw = integers(50, 24, device=gpu_form), integers(50, 72, device=gpu_form), torch.ones(3, 24, 72)
    expected = dw + torch.stack([(dy[a:b].T.float() @ x[a:b].float()).cpu() for a, b in ((2, 9), (9, 9), (9, 47))])
    added_by_segment(dy, x, indices([2, 9, 9, 47], gpu_form), dw := dw.to(gpu_form))
    assert_exact(dw, expected)


def test_a_bad_key_loses_only_its_own_term(cuda):
    given = keyed_inputs(cuda, 300, 64, 128)
    given[2][3], given[2][7] = 2**30, -9
    assert_exact(added_by_key(*given), keyed_oracle(*given))


def gradients(function, given, upstream):
    given = [one.detach().requires_grad_() for one in given]
    return torch.autograd.grad(result := function(*given), given, upstream.to(result))


def assert_near(ours, theirs, given, upstream):
    expected = gradients(theirs, [one.cpu().double() for one in given], upstream)
    for got, wanted in zip(gradients(ours, given, upstream), expected, strict=True):
        assert (got.cpu() - wanted).norm() < 1e-2 * wanted.norm()


def random(device, *shape):
    return (torch.randn(shape) * shape[-1] ** -0.5).to(device, torch.bfloat16)


@pytest.mark.parametrize("slices", [(192,), pytest.param((128, 32, 32), marks=pytest.mark.slow)], ids=len)
def test_loras_gradients_in_the_gpu_forms(gpu_form, slices):
    tokens, count = 1100 if gpu_form == "cuda" else 40, len(slices)
    slots, ranks = torch.randint(-1, 3, (tokens,)), torch.tensor([16, 0, 5, 16], dtype=torch.int32)
    weight, scales = random(gpu_form, 192, 128), torch.tensor([2, 1, 0.5, 1])
    plan, pool = lora.route(slots.to(gpu_form), 4), {"ranks": ranks.to(gpu_form), "scales": scales.to(gpu_form)}

    def in_torch(x, a, b):
        used = (torch.arange(16) < ranks[slots, None]) * (slots >= 0)[:, None] * scales[slots, None]
        h = torch.einsum("tk,tsrk->str", x, a[slots].unflatten(1, (count, 16))) * used
        deltas = [torch.einsum("tr,tnr->tn", *pair) for pair in zip(h, b[slots].split(slices, 1))]
        return x @ weight.cpu().double().T + torch.cat(deltas, 1)

    given = [random(gpu_form, *shape) for shape in ((tokens, 128), (4, count * 16, 128), (4, 192, 16))]

    def ours(x, a, b):
        return lora.lora_linear(x, weight, a, b, plan, slices=slices, **pool)

    assert_near(ours, in_torch, given, torch.randn(tokens, 192).bfloat16())


@pytest.mark.slow
def test_the_experts_gradients_in_the_gpu_forms(gpu_form):
    tokens = 600 if gpu_form == "cuda" else 20
    ids = torch.randint(-1, 3, (tokens, 2))

    def in_torch(x, gate_up, down, weights):
        gate, up = torch.einsum("tk,tjnk->tjn", x, gate_up[ids]).chunk(2, 2)
        return torch.einsum("tji,tjni,tj->tn", gate * gate.sigmoid() * up, down[ids], weights * (ids >= 0))

    given = [random(gpu_form, *shape) for shape in ((tokens, 128), (4, 128, 128), (4, 128, 64), (tokens, 2))]

    def ours(x, gate_up, down, weights):
        return moe.experts(x, gate_up, down, ids.to(gpu_form), weights)

    assert_near(ours, in_torch, [given[0] * 8, *given[1:]], torch.randn(tokens, 128).bfloat16())


@pytest.mark.parametrize("body", [0, 1], ids=["decoded in the product", "decoded ahead"])
@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_a_quantized_weight_along_its_other_axis(cuda, scheme, body):
    weight, op = quant.QuantWeight.quantize(random(cuda, 320, 256), scheme), LINEAR[scheme]
    given, upstream = (
        [random(cuda, 300, 256), *weight._stored.arguments, None, None, None, "none"],
        random(cuda, 300, 320),
    )
    binding = bind(op._spec, given)
    spec, backward = op._training.trained(binding.statics, ["x"]).backward()
    offered = [*given, *constants(op._spec, binding), upstream]
    with overriding(choice=Choice(body)):
        got = backward(*(offered[at] for at in spec.takes))
    expected = upstream.double() @ weight.dequantize(torch.bfloat16).double()
    assert (got - expected).norm() < 4e-3 * expected.norm()


def test_a_bias_takes_its_gradient_without_another_product():
    @ow.op
    def layer(x: ow.In = F[T, K], w: ow.In = F[N, K], bias: ow.In = F[N]):
        y = ow.empty(F[T, N])
        for t, n in ow.grid(T, N):
            y[t, n] = ow.tanh(ow.sum(x[t, k] * w[n, k] for k in ow.span(K)) + bias[n])
        return y

    *_, backward = training_cases(Case(layer, T=4096, N=1024, K=512, F="bf16"))
    kernels = program_for(backward.op, backward.arguments("meta"), TARGETS["sm_90a"]).kernels
    assert [one.schedule for one in kernels if one.schedule != "loops"] == ["tiled"] * 3
