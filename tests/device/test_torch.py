"""Autograd, torch.compile and CUDA graphs."""

import pytest
import torch

from helpers import add_lora_oracle, assert_exact, indices, integers, lora_inputs, sgemm_a_oracle, sgemm_b_oracle
from moe_gelu import moe_gelu
from opweave import ArgumentError, lora
from opweave.ops.built_in import BUILT_IN

SLOTS = [0, 1, 2, 3, -1, 0, 1, 2]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def test_writing_a_saved_tensor_makes_backward_raise(device):
    y, x, a, b = lora_inputs(device)
    loss = (torch.ones_like(y, requires_grad=True) * y).sum()
    lora.add_lora(y, x, a, b, indices(SLOTS, device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_gradient_is_never_dropped(device):
    y, x, a, b = lora_inputs(device)
    slots, b = indices(SLOTS, device), torch.nn.Parameter(b)
    expected = add_lora_oracle(y, x, a, b.detach(), slots)
    for call in (
        lambda y: lora.add_lora(y, x, a, b, slots),
        lambda y: BUILT_IN["add_lora"].torch_op(y, x, [a], [b], slots, [], [256], None, None),
    ):
        for is_enabled in False, True:
            with torch.set_grad_enabled(is_enabled):
                call(written := y.clone())
            assert written.requires_grad == is_enabled
            assert_exact(written.detach(), expected)


def test_inference_mode(device):
    with torch.inference_mode():
        y, x, a, b = lora_inputs(device)
        expected = add_lora_oracle(y, x, a, b, indices(SLOTS))
        lora.add_lora(y, x, a, b, indices(SLOTS, device))
    assert_exact(y, expected)


def test_ops_pass_torchs_own_checks(device):
    y, x, a, b = lora_inputs(device)
    slots = indices(SLOTS, device)
    for op, arguments in (
        (BUILT_IN["add_lora"], (y, x, [a], [b], slots, [], [256], None, None)),
        (moe_gelu, (x, a, slots.abs())),
        (BUILT_IN["static_quant_linear"], (x, y.T.to(torch.int8), x[0, :8], None, None, None, None, torch.half)),
    ):
        assert set(torch.library.opcheck(op.torch_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_views(device, dynamic):
    _, x, a, b = lora_inputs(device)
    plan = lora.route(indices(SLOTS, device), 4)

    def layer(outer):
        lora.add_lora(outer[2:, 2:258], x, a, b, plan)
        return outer * 1

    eager = integers(10, 300, device=device)
    compiled = eager.clone()
    assert_exact(torch.compile(layer, fullgraph=True, dynamic=dynamic)(compiled[:, 1:290]), layer(eager[:, 1:290]))
    assert_exact(compiled, eager)


def test_a_compiled_function_routes_and_follows_new_lengths(device):
    _, _, a, b = lora_inputs(device)
    kept, ranks = lora.route(indices([0], device), 4, 64), indices([16, 4, 0, 8], device)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(y, x, slots):
        lora.add_lora(y, x, a, b, lora.route(slots, 4))
        lora.add_lora(y, x, (a,), (b,), kept, ranks=ranks)

    for tokens in (8, 5, 9, 20):
        (y, x, _, _), slots = (
            lora_inputs(device, tokens),
            torch.randint(-1, 4, (tokens,), device=device, dtype=torch.int32),
        )
        expected = add_lora_oracle(add_lora_oracle(y, x, a, b, slots), x, a, b, slots, ranks=ranks)
        kept.update(slots)
        layer(y, x, slots)
        assert_exact(y, expected)


@pytest.mark.slow
def test_every_function_compiles_to_one_graph(device):
    y, x, a, b = lora_inputs(device)
    slots, lengths, ranks, offsets = (indices(values, device) for values in ([1, 3], [5, 3], [16, 8, 4, 2], [0, 256]))
    rows, scales, tail = indices(SLOTS, device), torch.ones(4, device=device), (lengths, lengths, slots, 2, 5, 8)

    def everything(y):
        h = x.new_empty(8, 16)
        lora.bgmv_shrink(x, a, h, rows, 1.0)
        lora.bgmv_expand(h, b, y, rows)
        lora.bgmv_expand_slice(h, b, y, rows, 0, 256)
        lora.sgmv_shrink(x, a, h, *tail, 1.0)
        lora.sgmv_expand(h, b, y, *tail, True)
        lora.sgmv_expand_slice(h, b, y, *tail, 0, 256, True)
        h = lora.sgemm_lora_a_fwd(x, a, slots, lengths, ranks, scales)
        return lora.sgemm_lora_b_fwd(h, b, slots, lengths, ranks, offsets, y) + lora.sgemm_lora_b_fwd(
            h, b, slots, lengths, ranks, offsets
        )

    assert_exact(torch.compile(everything, fullgraph=True, backend="aot_eager")(y.clone()), everything(y.clone()))


@pytest.mark.parametrize("tokens", [8, 1024])
def test_a_graph_follows_new_indices_and_ranks(cuda, tokens):
    y, x, a, b = lora_inputs(cuda, tokens)
    plan, ranks = lora.route(indices([0] * tokens, cuda), 4, 2 * tokens), indices([16] * 4, cuda)
    graph, start = torch.cuda.CUDAGraph(), y.clone()
    with torch.cuda.graph(graph):
        lora.add_lora(y, x, a, b, plan, ranks=ranks)
    for slots in ([0, 1, 2, 3] * (tokens // 4), [-1] * tokens, [3, 1], [2, 1, 0, 3] * (tokens // 2)):
        plan.update(indices(slots, cuda))
        ranks.random_(0, 17)
        y.copy_(start)
        graph.replay()
        assert_exact(y, add_lora_oracle(start, x, a, b, indices((slots + [-1] * tokens)[:tokens]), ranks=ranks))


def test_a_graph_follows_new_segments(cuda):
    y, x, a, b = lora_inputs(cuda, 64)
    metadata = slots, lengths, _ = [indices(values, cuda) for values in ([0, 0, 0], [64, 0, 0], [16] * 4)]
    scales, offsets, graph, start = (
        torch.ones(4, device=cuda),
        indices([0, 256], cuda),
        torch.cuda.CUDAGraph(),
        y.clone(),
    )
    with torch.cuda.graph(graph):
        lora.sgemm_lora_b_fwd(lora.sgemm_lora_a_fwd(x, a, *metadata, scales), b, *metadata, offsets, y)
        with pytest.raises(ArgumentError, match="lora_ranks is on cpu"):
            lora.sgemm_lora_a_fwd(x, a, slots, lengths, indices([16] * 4), scales)
    for tensor, values in zip(metadata, ([2, 1, 3], [20, 1, 30], [0, 3, 16, 8])):
        tensor.copy_(indices(values))
    graph.replay()
    assert_exact(y, sgemm_b_oracle(sgemm_a_oracle(x, a, *metadata, scales, 1), b, *metadata, offsets, start))


@pytest.mark.parametrize("tokens", [8, 200])
def test_back_to_back_calls_see_each_others_results(cuda, tokens):
    """Kernels start before the one ahead ends, and the plan, x and y all come from the calls just before."""
    y, x, a, b = (torch.randn_like(tensor) / 16 for tensor in lora_inputs(cuda, tokens))
    batches, plan = torch.randint(-1, 4, (40, tokens), device=cuda), lora.route(indices([0] * tokens, cuda), 4)

    def chain(y, x, pause):
        for slots in batches:
            plan.update(slots)
            pause()
            lora.add_lora(y, x, a, b, plan)
            pause()
            lora.add_lora(x, y, a, b, plan)
            pause()
        return y

    expected = chain(y.clone(), x.clone(), torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(y.clone(), x.clone(), lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(got, expected)


def test_a_call_never_waits_and_holds_little_scratch(cuda):
    y, x, a, b = lora_inputs(cuda, tokens=4096, slots=64)
    slots = torch.randint(-1, 64, (4096,), device=cuda)
    lora.add_lora(y, x, a, b, slots)
    torch.cuda.reset_peak_memory_stats()
    before, busy = torch.cuda.memory_allocated(), torch.cuda.Event()
    torch.cuda._sleep(10**9)
    busy.record()
    lora.add_lora(y, x, a, b, slots)
    assert not busy.query()
    assert torch.cuda.max_memory_allocated() - before < 1.5 * 4096 * 16 * 2
