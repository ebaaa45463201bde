"""Times a host's own four LoRA layers of Llama-3-8B in a CUDA graph, on its kernels and on ours.

Then its expert layer. Usage: speed.py [linear | experts]
"""

import os
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

os.environ["VLLM_LORA_ENABLE_DUAL_STREAM"] = "1"  # vLLM defines that op only if this is set at its import

import bare

import torch

import expert_speed
from block import MOST_DECODE_TOKENS, PARTS, Block, assert_right, requests_for, rows_of
from opweave.bench.report import Report
from opweave.bench.timing import graph_timer, in_turns

MOST_TOKENS = 8192
MIXED = sorted(8 << number % 6 for number in range(50))
BASE_ONLY = "No adapter, base-only graph"  # vLLM's default, and a setting of SGLang
IDLE = [BASE_ONLY] + ["No adapter"] * (bare.HOST == "sglang")
# The pool's ranks, and its batches: their names in the summary, tokens and adapters.
POOLS = [
    ([16], [("Decode", 1, 1)]),
    ([16] * 8, [("Decode", tokens, 8) for tokens in (8, 32, 128)] + [("Prefill", 2048, 8), ("Prefill", 8192, 8)]),
    ([16] * 32, [("Decode", tokens, 32) for tokens in (32, 128, 256)]),
    (MIXED, [("Ranks 8 to 256", tokens, 50) for tokens in (64, 128, 256)]),
    (MIXED, [("Rank 8 in that pool", tokens, 8) for tokens in (8, 32, 128)]),
    ([16] * 8, [(kind, tokens, 0) for kind in IDLE for tokens in (1, 8, 32, 128, 256)] + [(IDLE[-1], 2048, 0)]),
]
SETTINGS = {"vllm": ["vLLM", "Dual stream"], "sglang": ["triton_v2"]}


def setting(name):
    """vLLM reads this both when it makes a layer and when it launches a kernel."""
    return mock.patch.dict(os.environ, VLLM_LORA_ENABLE_DUAL_STREAM=str(int(name == "Dual stream")))


def servers_for(host, block, ranks):
    # Each block has a pool of its own, so no adapter stays in the L2. SGLang gives base rows a slot.
    blocks, slots = 8 if max(ranks) == 16 else 1, len(ranks) + (bare.HOST == "sglang")
    servers = {}
    for name in (*SETTINGS[bare.HOST], "opweave"):
        with setting(name):
            servers[name] = host.Server(
                block, slots, max(ranks), blocks=blocks, most_tokens=MOST_TOKENS, ours=name == "opweave"
            )
    return servers


def measure(servers, block, requests, is_base_only):
    """Microseconds for one block."""
    rows = rows_of(requests)
    xs = {name: block.inputs(name, len(rows)) for name in PARTS}
    expected = {name: block.expected(name, x, rows) for name, x in xs.items()}
    spacer, repeats = xs["o_proj"][:MOST_DECODE_TOKENS].clone(), 8 if len(rows) <= MOST_DECODE_TOKENS else 2

    def run(blocks, ys):
        for at in range(repeats):
            for name, layer in blocks[at % len(blocks)].items():
                spacer.neg_()  # as in a model, where no product overlaps the one before it
                ys[name] = layer(xs[name])[0]

    plain = [{name: layer.base_layer for name, layer in servers["opweave"].layers[0].items()}]
    timers = {"Without LoRA": graph_timer(partial(run, plain, {}))}
    for name, server in servers.items():
        server.select(requests, graph=True)
        with setting(name), server.running(capturing=True, base_only=is_base_only):
            timers[name] = graph_timer(partial(run, server.layers, ys := {}))
        timers[name]()
        for part, y in ys.items():
            assert_right(y, expected[part])
    return {name: time / repeats for name, time in in_turns(timers, rounds=15).items()}


def summary(kind, rows):
    if kind in IDLE:
        most = max(row["opweave"] / row["Without LoRA"] for row in rows)
        return f"- {kind}: at most {most:.2f}x the time without LoRA."
    ours = sum(row["opweave"] - row["Without LoRA"] for row in rows)
    theirs = sum(min(row[name] for name in SETTINGS[bare.HOST]) - row["Without LoRA"] for row in rows)
    return f"- {kind}: our taxes sum to {ours:.0f}, which is {ours / theirs:.2f} of the host's {theirs:.0f}."


def linear(host, pools=POOLS):
    block, kinds = Block(hidden=4096, heads=32, key_heads=8, inner=14336, has_bias=False), {}
    for ranks, batches in pools:
        adapters = [block.adapter(rank) for rank in ranks]
        servers = servers_for(host, block, ranks)
        for kind, tokens, count in batches:
            times = measure(servers, block, requests_for(adapters[:count] or [None], tokens), kind == BASE_ONLY)
            kinds.setdefault(kind, []).append({"Batch": kind, "Tokens": tokens, "Adapters": count, **times})
    report = Report(f"{bare.HOST}'s layers on {torch.cuda.get_device_name()}")
    for kind, rows in kinds.items():
        report.rows += sorted(rows, key=lambda row: row["Tokens"])
        report.notes.append(summary(kind, rows))
    return report


def experts(host):
    with setting("One stream"):
        return expert_speed.report(
            [row() for model in expert_speed.MODELS for row in expert_speed.prepared(host, model)]
        )


def started():
    if not bare.ON_GPU:
        sys.exit("this benchmark needs a CUDA device")
    torch.set_grad_enabled(False)
    host = import_module(f"{bare.HOST}_server")
    with tempfile.TemporaryDirectory() as folder:
        host.start(Path(folder, "meeting"))
    return host


if __name__ == "__main__":
    parts = {"linear": linear, "experts": experts}
    if not set(chosen := sys.argv[1:] or parts) <= set(parts):
        sys.exit(__doc__)
    host = started()
    for name in chosen:
        print(parts[name](host).markdown())
