"""What holds for the expert layers of both hosts."""

from functools import partial

from bare import HOST

import pytest
import torch

import sorts
from block import Block, rows_of
from checks import (
    check,
    check_experts,
    child,
    compiling_lazily,
    output_of,
    programs_compiled,
    programs_used,
    start_line,
)
from mixture import Mixture

FORMS = {
    "plain": {},
    "routed scaling and shared outer adapters": {"routed_scale": 2.5, "shares_outer": True},
    "relu2": {"activation": "relu2"},
    "one A for gate and up": {"shares_a": True},
    "gpt-oss": {"activation": "swigluoai", "has_bias": True, "shares_a": True},
    "FP8": {"is_fp8": True},
}
if HOST == "vllm":  # SGLang's layer refuses them before there is any LoRA
    FORMS |= {name: {"activation": name} for name in ("gelu", "gelu_tanh")}


@pytest.fixture
def mixture():
    return Mixture()


@pytest.fixture
def serve(host, block):
    with compiling_lazily():
        yield partial(host.Server, block, slots=3, rank=16)


def mixed(mixture):
    return [(mixture.adapter(16, 2), 3), (None, 2), (mixture.adapter(5, 0.5), 3)]


@pytest.mark.parametrize("form", FORMS)
def test_a_form(serve, form, ran):
    mixture = Mixture(**FORMS[form])
    check_experts(serve(mixture=mixture), mixed(mixture))
    assert ran == ["experts_with_lora" + "_fp8" * mixture.is_fp8]


@pytest.mark.parametrize("tokens", [1, 50])
def test_beside_our_linear_layers(serve, block, mixture, tokens, ran):
    server, adapter = serve(mixture=mixture), mixture.adapter(8, 2)
    adapter.pairs |= block.adapter(8, parts=["q_proj", "v_proj", "o_proj"]).pairs
    check(server, [(adapter, tokens)])
    check_experts(server, [(adapter, tokens)])
    assert set(ran) == {"lora_linear", "experts_with_lora"}


def test_a_batch_without_adapters_runs_no_lora(serve, mixture, ran):
    server = serve(mixture=mixture)
    server.select([(mixture.adapter(16), 3)])
    check_experts(server, [(None, 1)] * 8)
    assert ran == ["experts"]


def test_padded_rows_get_no_adapter_and_may_have_no_expert(serve, mixture):
    server, adapter = serve(mixture=mixture), mixture.adapter(16)
    server.select([(adapter, 1)] * 16, graph=True)
    server.select([(adapter, 1)] * 3)
    x, ids, shares = mixture.inputs(8)
    ids[6:] = -1
    mixture.assert_right(server.experts(x, ids, shares), mixture.expected(x, ids, shares, [adapter] * 3))


def test_a_swapped_adapter_leaves_nothing_behind(serve, block, mixture):
    server = serve(slots=1, mixture=mixture)
    for adapter in (mixture.adapter(4), mixture.adapter(16), block.adapter(8, parts=["o_proj"]), mixture.adapter(8)):
        check_experts(server, [(adapter, 8)])


@pytest.mark.parametrize("is_fp8", [False, True])
def test_it_reads_the_hosts_own_tensors_up_to_each_slots_rank(serve, is_fp8):
    mixture = Mixture(is_fp8=is_fp8)
    server, small = serve(mixture=mixture), mixture.adapter(5)
    check_experts(server, [(small, 8)])
    for a, b in server.expert_pools():
        a[:, :, 5:], b[..., 5:] = torch.nan, torch.nan
        b *= 2
    small.scale = 2
    for stack in (*server.expert_weights(), *mixture.weights.values()):
        stack.view(torch.uint8).copy_(stack.view(torch.uint8).roll(1, 0))
    check_experts(server, [(small, 8)])


def test_batch_invariance(host, serve, mixture, ran):
    with host.invariance():
        server = serve(mixture=mixture)
    inputs, other = mixture.inputs(40), mixture.adapter(8)
    for mine in (mixture.adapter(16), None):
        results = []
        for others in ([], [(other, 39)]):
            server.select(requests := [(mine, 1), *others])
            results.append(server.experts(*(one[: len(rows_of(requests))].clone() for one in inputs))[:1])
        mixture.assert_right(results[0], mixture.expected(*(one[:1] for one in inputs), [mine]))
        assert torch.equal(*results)
    assert set(ran) == {"experts_with_lora, invariant"}


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("tokens", [1, 12], ids=["decode", "prefill"])
def test_a_graph_follows_batches_and_swaps(serve, mixture, tokens):
    server, graph = serve(mixture=mixture), torch.cuda.CUDAGraph()
    first, second, third = mixture.adapter(16, 2), mixture.adapter(8, 0.5), mixture.adapter(4, 2)
    server.select([(None if HOST == "sglang" else first, tokens)] * 4, graph=True)
    inputs = mixture.inputs(4 * tokens)
    with server.running(capturing=True):
        server.experts(*inputs)
        with torch.cuda.graph(graph):
            y = server.experts(*inputs)
    for adapters in ([first, None, second, first], [second], [None] * 4, [third, None, second], [first, third, None]):
        server.select(requests := [(adapter, tokens) for adapter in adapters], graph=True)
        for held, new in zip(inputs, mixture.inputs(4 * tokens)):
            held.copy_(new)
        graph.replay()
        mixture.assert_right(y, mixture.expected(*inputs, rows_of(requests)))


def test_a_compiled_layer_follows_batches(serve, mixture):
    server = serve(mixture=mixture)
    compiled = torch.compile(server.experts_alone, backend="aot_eager", fullgraph=True)
    for requests in ([(None, 8)], mixed(mixture)):  # traced without adapters, which must not be frozen
        server.select(requests)
        inputs = mixture.inputs(8)
        mixture.assert_right(compiled(*inputs), mixture.expected(*inputs, rows_of(requests)))


@pytest.mark.parametrize("form", [{"shares_outer": True, "has_bias": True}, {"is_fp8": True}], ids=["dense", "FP8"])
def test_the_start_compiles_every_variant(host, form):
    mixture = Mixture(top=3, inner=128, **form)
    adapter = mixture.adapter(8)

    def started():
        server = host.Server(Block(), slots=3, rank=16, most_tokens=24, mixture=mixture)
        server.select([(None, 1)])
        return server

    def serve(server):
        for tokens in range(1, 25):
            for own in (adapter, None):
                server.select([(own, tokens)])
                server.experts(*mixture.inputs(tokens))

    ahead, server = programs_compiled(started)
    assert programs_used(partial(serve, server)) <= ahead


def test_the_start_counts_them(host, serve, mixture):
    line = start_line(host, lambda: serve(mixture=mixture).select([(None, 1)]))
    assert line.endswith("0 after it. It runs 1 of 1 expert layers")


def test_what_we_cannot_take_stays_the_hosts(host, serve, ran):
    """SGLang refuses this layer too, so its runner is not made here."""
    with host.without_its_experts() as hosts:

        def start():
            server = serve(mixture=Mixture(limit=1.0))
            server.select([(None, 2)])
            server.experts(*server.mixture.inputs(2))

        line = start_line(host, start)
    reason = "a clamped silu" if HOST == "vllm" else "this form of the activation silu"
    assert line.endswith(f"It runs 0 of 1 expert layers; the host keeps 1 for {reason}")
    assert hosts.called and not ran


@pytest.mark.usefixtures("gpu")
def test_the_hosts_own_experts_agree(serve, ran):
    mixture = Mixture(routed_scale=2.5)
    sorts.stand_in()
    check_experts(serve(mixture=mixture, ours=False), mixed(mixture))
    assert not ran


@pytest.mark.parametrize("layout", ["a part of each", "whole experts"])
def test_two_shards(layout, tmp_path):
    output = output_of(*(child("expert_shard.py", tmp_path / "meeting", shard, layout) for shard in range(2)))
    assert "shard 0 is right" in output and "shard 1 is right" in output
