"""What holds for the LoRA layers of both hosts."""

import gc
import json
from functools import partial

from bare import DEVICE, HOST

import pytest
import torch
from typer.testing import CliRunner

from block import LINEAR, PARTS, Block, assert_right, rows_of, signed
from checks import check, child, output_of, programs_compiled, programs_used, start_line
from opweave.cli import app


def batches(block):
    full, half, partial_one = block.adapter(16, 2), block.adapter(8, 0.5), block.adapter(3, 4, ["q_proj", "v_proj"])
    return {
        "prefill": [(full, 21), (half, 7), (partial_one, 30)],
        "prefill with base rows": [(half, 5), (None, 9), (full, 4)],
        "decode": [(adapter, 1) for adapter in (half, full, None, partial_one, half)],
        "one token": [(partial_one, 1)],
    }


@pytest.mark.parametrize("batch", ["prefill", "prefill with base rows", "decode", "one token"])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_batch(host, block, batch, quantized, ran):
    check(host.Server(block, slots=4, rank=16, quantized=quantized), batches(block)[batch])
    assert ran == ["add_lora" if quantized else "lora_linear"] * 4


@pytest.mark.parametrize("quantized", [False, True])
def test_a_batch_without_adapters_runs_no_lora(host, block, quantized, ran):
    server = host.Server(block, slots=2, rank=16, quantized=quantized)
    server.select([(block.adapter(16), 3)])
    check(server, [(None, 1)] * 3)
    server.select([(None, 1)] * 3, graph=True)
    with server.running(capturing=True, base_only=True):
        server.layers[0]["o_proj"](block.inputs("o_proj", 3))
    assert not ran


@pytest.mark.parametrize("quantized", [False, True])
def test_padded_rows_get_no_adapter_from_an_earlier_batch(host, block, quantized):
    server, adapter = host.Server(block, slots=2, rank=16, quantized=quantized), block.adapter(16)
    server.select([(adapter, 1)] * 16, graph=True)
    check(server, [(adapter, 1)] * 3, padding=5)


def test_a_swapped_adapter_leaves_nothing_behind(host, block):
    server = host.Server(block, slots=1, rank=16)
    for rank, parts in ((16, LINEAR), (4, ["q_proj", "v_proj", "down_proj"]), (8, LINEAR)):
        check(server, [(block.adapter(rank, 2, parts), 3)])


@pytest.mark.parametrize("quantized", [False, True])
def test_a_small_adapter_reads_only_its_own_ranks(host, block, quantized):
    server, small = host.Server(block, slots=2, rank=64, quantized=quantized), block.adapter(5)
    server.select([(small, 1)])
    for name in PARTS:
        for a, b in server.pools(name):
            a[:, 5:], b[:, :, 5:] = torch.nan, torch.nan
            assert b[server.slot_of(small), :, :5].stride(0) == 1
    check(server, [(small, 1), (None, 1), (small, 1)])
    check(server, [(small, 40)])


@pytest.mark.skipif(HOST == "sglang" and DEVICE == "cpu", reason="SGLang's kernels for them need CUDA")
def test_embeddings_and_logits(host, block):
    server, ends = host.Server(block, slots=3, rank=16, ends=True), ["embed_tokens", "lm_head", *LINEAR]
    requests = [(block.adapter(16, 2, ends), 4), (None, 2), (block.adapter(8, 0.5, ends), 3)]
    check(server, requests)
    tokens, x = torch.randint(block.vocabulary, (9,), device=DEVICE), signed(3, block.hidden)
    one_hot = torch.nn.functional.one_hot(tokens, block.vocabulary)
    assert_right(server.embed(tokens), block.product("embed_tokens", one_hot, rows_of(requests)))
    assert_right(server.logits(x), block.product("lm_head", x, [adapter for adapter, _ in requests]))


def test_batch_invariance(host, ran):
    block = Block(hidden=1024, inner=1024, has_bias=False)
    for part in LINEAR:
        block.weight(part).zero_()  # the base product is the host's
    with host.invariance():
        server = host.Server(block, slots=3, rank=16, most_tokens=320)
    mine, other, layer = block.adapter(16), block.adapter(8), server.layers[0]["down_proj"]
    x, results = block.inputs("down_proj", 301), []
    for others in ([], [(other, 1), (None, 1)] * 8, [(mine, 100), (other, 200)]):
        server.select(requests := [(mine, 1), *others])
        results.append(layer(x[: len(rows_of(requests))])[0][0])
    assert_right(results[0], block.expected("down_proj", x[:1], [mine])[0])
    assert all(torch.equal(results[0], result) for result in results)
    assert set(ran) == {"add_lora, invariant"}


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("tokens", [1, 20], ids=["decode", "prefill"])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_graph_follows_batches_and_swaps(host, block, tokens, quantized):
    server, rows = host.Server(block, slots=3, rank=16, most_tokens=128, quantized=quantized), 4 * tokens
    first, second = block.adapter(16, 2), block.adapter(8, 0.5)
    third = block.adapter(4, 4, ["q_proj", "v_proj", "gate_proj"])
    # SGLang captures with base rows alone, and vLLM with made-up adapters.
    server.select([(None if HOST == "sglang" else first, tokens)] * 4, graph=True)
    xs, graph = {name: block.inputs(name, rows) for name in PARTS}, torch.cuda.CUDAGraph()
    with server.running(capturing=True):
        server.layers[0]["o_proj"].base_layer(xs["o_proj"])  # cuBLAS cannot start in a capture
        with torch.cuda.graph(graph):
            ys = {name: layer(xs[name])[0] for name, layer in server.layers[0].items()}
    for adapters in ([first, None, second, first], [second], [None] * 4, [third, None, second], [first, third, None]):
        server.select([(first, 100), (first, 100)] if HOST == "sglang" else [(first, 128)])  # eager, between replays
        server.select(requests := [(adapter, tokens) for adapter in adapters], graph=True)
        graph.replay()
        for name in PARTS:
            assert_right(ys[name], block.expected(name, xs[name], rows_of(requests)))


@pytest.mark.usefixtures("gpu")
def test_no_weight_is_copied(host):
    def in_use():
        """As asked for: the allocator may give a block up to 1 MB more, if an earlier test left one."""
        gc.collect()
        return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)

    block, grown = Block(hidden=1024, inner=2048), {}
    adapter = block.adapter(64)
    servers = []
    for ours in (False, False, True):  # the first also pays for the block's weights and cuBLAS
        before = in_use()
        servers.append(host.Server(block, slots=8, rank=64, ours=ours))
        servers[-1].select([(adapter, 4)])
        for name, layer in servers[-1].layers[0].items() if ours else ():
            layer(block.inputs(name, 4))
        torch.nn.functional.linear(*block.inputs("o_proj", 8).chunk(2))
        grown[ours] = in_use() - before
    assert grown[True] - grown[False] < 64 * 1024 < min(a.nbytes for a, _ in servers[-1].pools("o_proj"))


@pytest.mark.parametrize("quantized", [False, True])
def test_the_start_and_warm_compile_every_variant(host, block, quantized, tmp_path):
    adapter = block.adapter(8)

    def started():
        server = host.Server(block, slots=3, rank=16, most_tokens=5000, quantized=quantized)
        server.select([(None, 1)])
        return server

    def serve(server):
        for tokens in (1, 3, 9, 17, 33, 65, 129, 257, 1025, 4097):
            check(server, [(adapter, tokens)])

    ahead, server = programs_compiled(started)
    (tmp_path / "config.json").write_text(json.dumps(block.config))
    words = ["warm", "--host", HOST, "--config", str(tmp_path), "--rank", "16"]
    warmed, result = programs_compiled(partial(CliRunner().invoke, app, words, catch_exceptions=False))
    assert f"programs for {HOST}" in result.output
    assert programs_used(partial(serve, server)) <= ahead <= warmed


def test_one_line_says_that_it_is_on(host, block):
    def start():
        server = host.Server(block, slots=2, rank=16, blocks=2)
        for _ in range(2):
            server.select([(block.adapter(4), 1)])

    line = start_line(host, start)
    assert line.startswith("opweave 0.") and line.endswith("8 linear layers: 8 inside the base product, 0 after it")


@pytest.mark.parametrize("layout", ["default", "fully-sharded"][: 2 if HOST == "vllm" else 1])
def test_two_shards(layout, tmp_path):
    output = output_of(*(child("shard.py", tmp_path / "meeting", shard, layout) for shard in range(2)))
    assert "shard 0 is right" in output and "shard 1 is right" in output
