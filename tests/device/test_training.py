"""Gradients under torch.compile, dispatch modes, autocast, checkpointing and CUDA graphs."""

import functools
import os
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import opweave as ow
import recurring
from differentiated import adapted, assert_same_gradients, drawn, layer_norm, leaves, scaled_in_place, swiglu
from helpers import ROOT, assert_exact
from opweave import ArgumentError, attention, lora, moe, quant
from opweave.ops.built_in import BUILT_IN

pytestmark = pytest.mark.filterwarnings("ignore::opweave.SlowKernelWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def users_ops(device, tokens):
    def layer(y, x, gain, bias):
        norms = scaled_in_place(y := layer_norm(y, gain, bias).clone(), x)
        return y * norms[:, None]

    return layer, leaves(device, (tokens, 20), (tokens, 20), 20, 20)


def add_lora(device, tokens):
    def layer(y, x, a, b, other_b, slots):
        lora.add_lora((y := y * 2).view(-1, 24), x, a, (b, other_b), slots)
        return y

    given = leaves(device, (1, tokens, 24), (tokens, 16), (3, 8, 16), (3, 16, 4), (3, 8, 4))
    return layer, [*given, torch.arange(tokens, device=device) % 4 - 1]


def lora_linear(device, tokens):
    def layer(x, a, b, weight, slots):
        return lora.lora_linear(x, weight, a, b, lora.route(slots, 3))

    given = leaves(device, (tokens, 16), (3, 16, 16), (3, 24, 16))
    return layer, [*given, torch.randn(24, 16, device=device), torch.arange(tokens, device=device) % 4 - 1]


def quant_linear(device, tokens):
    weight = quant.QuantWeight.quantize(torch.linspace(-1, 1, 512).view(16, 32), "int4", group_size=32).to(device)
    return lambda x, bias: quant.linear(x, weight, bias), leaves(device, (2, tokens, 32), 16)


def experts(device, tokens):
    def layer(x, logits, gate_up, down):
        weights, ids = moe.top_k(logits, 2)
        return moe.experts(x, gate_up, down, ids, weights)

    return layer, leaves(device, (tokens, 16), (tokens, 4), (4, 32, 16), (4, 16, 16))


def scanned(device, tokens):
    return recurring.linear, leaves(device, (3, tokens), (3, tokens))


def attended(device, tokens):
    return functools.partial(attention.attention, causal=True), leaves(device, *[(1, 2, tokens, 16)] * 3)


LAYERS = [users_ops, add_lora, lora_linear, quant_linear, experts, scanned, attended]
SOME = [one if one in (users_ops, add_lora) else pytest.param(one, marks=pytest.mark.slow) for one in LAYERS]


def gradients(layer, given):
    for one in (needing := [one for one in given if one.requires_grad]):
        one.grad = None
    (y := layer(*given)).sin().sum().backward()
    return [y.detach(), *(one.grad for one in needing)]


def assert_as_eager(wrapped, layer, given):
    torch.testing.assert_close(gradients(wrapped, given), gradients(layer, given))


@pytest.mark.parametrize("make", SOME)
def test_a_compiled_layer_trains_at_each_length_with_one_graph(evaluated, make):
    layer, _ = make(evaluated, 5)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 7, 9:
            assert_as_eager(compiled, layer, make(evaluated, tokens)[1])


def keeping_ours(context, op, *_, **__):
    is_kept = op.namespace == "opweave" and op._overloadname == "saving"
    return checkpoint.CheckpointPolicy.MUST_SAVE if is_kept else checkpoint.CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = [
    {"use_reentrant": True},
    {"use_reentrant": False},
    *(
        {"use_reentrant": False, "context_fn": functools.partial(checkpoint.create_selective_checkpoint_contexts, one)}
        for one in (keeping_ours, [])
    ),
]


@pytest.mark.parametrize("make", LAYERS)
def test_each_kind_of_checkpointing(evaluated, make):
    layer, given = make(evaluated, 7)
    for options in CHECKPOINTS:
        assert_as_eager(functools.partial(checkpoint.checkpoint, layer, **options), layer, given)


def test_checkpointing_in_a_compiled_graph(evaluated):
    layer, given = add_lora(evaluated, 7)
    compiled = torch.compile(
        lambda *given: checkpoint.checkpoint(layer, *given, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_as_eager(compiled, layer, given)


def test_a_compiled_graph_writes_its_own_input(evaluated):
    def through(op):
        return lambda y, x: op(y := y * 1, x)[:, None] * y

    compiled = torch.compile(lambda y, x: scaled_in_place(y, x), fullgraph=True, backend="aot_eager")
    assert_as_eager(through(compiled), through(scaled_in_place), leaves(evaluated, (7, 20), (7, 20)))


def test_a_mode_and_a_subclass_see_both_passes(device):
    given = drawn(layer_norm, device)
    expected, seen = gradients(layer_norm, given), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket)
            return op(*args, **kwargs or {})

    with Watching():
        torch.testing.assert_close(gradients(layer_norm, given), expected)
    assert seen.count(layer_norm.torch_op.overloadpacket) == 2
    pairs = [TwoTensor(one.detach(), one.detach().clone()).requires_grad_() for one in given]
    torch.testing.assert_close([one.b for one in gradients(layer_norm, pairs)], expected)


def test_meta_tensors_get_gradients():
    given = leaves("meta", (7, 20), 20, 20)
    assert [one.shape for one in gradients(layer_norm, given)[1:]] == [one.shape for one in given]


@pytest.mark.slow
def test_torchs_own_checks_pass_with_gradients(device):
    y, x, a, b, other_b, slots = add_lora(device, 7)[1]
    for op, given in (
        (layer_norm, drawn(layer_norm, device)),
        (BUILT_IN["add_lora"], [y[0] * 1, x, [a], [b, other_b], slots, [], [16, 8], None, None]),
        (scaled_in_place, [one * 1 for one in leaves(device, (7, 20), (7, 20))]),
    ):
        assert set(torch.library.opcheck(op.torch_op, given).values()) == {"SUCCESS"}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_plan_that_has_been_updated_since_is_noticed(evaluated, checkpointed):
    x, a, b, weight, slots = lora_linear(evaluated, 7)[1]
    call = functools.partial(checkpoint.checkpoint, lora.lora_linear, use_reentrant=False)
    y = (call if checkpointed else lora.lora_linear)(x, weight, a, b, plan := lora.route(slots, 3))
    plan.update(slots.flip(0))
    with pytest.raises(ArgumentError, match="lora_linear: plan has been updated since the forward"):
        y.sum().backward()


@pytest.mark.slow
def test_a_compiled_graph_notices_that_too_and_refuses_a_second_derivative(evaluated):
    x, a, b, weight, slots = lora_linear(evaluated, 7)[1]
    compiled, plan = torch.compile(lora.lora_linear, fullgraph=True, backend="aot_eager"), lora.route(slots, 3)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        torch.autograd.grad(compiled(x, weight, a, b, plan).square().sum(), x, create_graph=True)[0].sum().backward()
    y = compiled(x, weight, a, b, plan)
    plan.update(slots.flip(0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_argument_that_the_backward_does_not_read_is_not_kept(evaluated):
    y, x, a, b, slot = drawn(adapted, evaluated)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        adapted(y := y.clone(), x, a.detach(), b.detach(), slot)
    assert [one.shape for one in kept] == [a.shape, b.shape, slot.shape]


def test_each_call_has_its_own_scalars(cpu):
    @ow.op
    def times(x: ow.In = ow.f32[4], factor: ow.Float = 1.0):
        y = ow.empty(ow.f32[4])
        for t in ow.span(4):
            y[t] = x[t] * factor
        return y

    (times(x := torch.ones(4, requires_grad=True), 2.0) + times(x, 5.0)).sum().backward()
    assert_exact(x.grad, torch.full((4,), 7.0))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_autocast_lowers_a_products_operands_and_widens_others(evaluated, compiled):
    def layer(x, weight, gain, bias):
        return (hidden := swiglu(x.bfloat16(), weight)), layer_norm(hidden, gain, bias)

    def by_hand(x, weight, gain, bias):
        return layer_norm(swiglu(x.bfloat16(), weight.bfloat16()).float(), gain, bias)

    given = [*drawn(swiglu, evaluated), *drawn(layer_norm, evaluated)[1:]]
    with pytest.raises(ArgumentError, match=r"gate_up has dtype torch\.float32, expected torch\.bfloat16"):
        layer(*given)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with torch.autocast(evaluated, torch.bfloat16):
        assert [one.dtype for one in run(*given)] == [torch.bfloat16, torch.float32]
        got = gradients(lambda *given: run(*given)[1], given)
    torch.testing.assert_close(got, gradients(by_hand, given))


def test_under_autocast_a_written_argument_keeps_its_dtype(evaluated):
    y, x = leaves(evaluated, (7, 20), (7, 20))
    with torch.autocast(evaluated, torch.bfloat16):
        assert_same_gradients(
            lambda y, x: scaled_in_place(y * 1, x.bfloat16()), lambda y, x: (y.sin() * x).square().sum(1), [y, x], 1e-2
        )


SCRIPT = """
import torch
from torch._dynamo.utils import counters
from device.test_training import add_lora, assert_as_eager

layer, given = add_lora("{device}", 7)
assert_as_eager(torch.compile(layer, fullgraph=True, dynamic=True), layer, given)
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_inductors_graph_on_disk_trains_in_a_new_process(device, tmp_path):
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    command = [sys.executable, "-c", SCRIPT.format(device=device)]
    assert [subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2)] == ["0", "1"]


def test_a_graph_from_another_backward_is_refused(cpu):
    given = drawn(layer_norm, cpu)
    (call,) = [
        one for one in make_fx(lambda *given: layer_norm(*given))(*given).graph.nodes if "saving" in str(one.target)
    ]
    with pytest.raises(ArgumentError, match="traced with another backward"), torch.no_grad():
        call.target(given, [], [], call.args[-1].replace("y_gradient", "z_gradient"))


@pytest.mark.parametrize("make", LAYERS)
def test_a_cuda_graph_holds_both_passes(cuda, make):
    (layer, given), stream, graph = make(cuda, 40), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(layer, given)
    with torch.cuda.graph(graph, stream=stream):
        captured = gradients(layer, given)
    with torch.no_grad():
        for one in given:
            one.copy_(one.flip(0) if not one.is_floating_point() else torch.randn_like(one) / 4)
    graph.replay()
    torch.testing.assert_close(captured, gradients(layer, given))
