"""Times a host's own expert layer in a CUDA graph, with and without LoRA, on its kernels and on ours."""

from contextlib import nullcontext
from functools import partial

from bare import HOST

import torch

import sorts
from block import Block, requests_for, rows_of
from checks import compiling_lazily
from mixture import Mixture
from opweave.bench.report import Report
from opweave.bench.timing import graph_timer, in_turns

MODELS = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral": (8, 2, 4096, 14336)}  # experts, top k, hidden and inner
TOKENS, ADAPTERS, RANK = (1, 8, 32, 256, 4096), 8, 16
SIDES = "Host", "opweave"


def prepared(host, model, counts=TOKENS):
    """Captures and checks the graphs. Returns for each count what times it and gives its row."""
    sorts.stand_in()
    mixture = Mixture(*MODELS[model])
    block, adapters = Block(hidden=mixture.hidden), [mixture.adapter(RANK) for _ in range(ADAPTERS)]
    slots = ADAPTERS + (HOST == "sglang")  # SGLang gives base rows a slot
    with compiling_lazily():
        servers = {
            side: host.Server(block, slots, RANK, most_tokens=max(counts), ours=side == "opweave", mixture=mixture)
            for side in SIDES
        }
        # The largest comes first, since vLLM frees a workspace that it outgrows.
        return [_cell(model, servers, adapters, tokens) for tokens in sorted(counts, reverse=True)][::-1]


def _select(server, requests):
    with server.running(capturing=True):
        server.select(requests, graph=True)


def _cell(model, servers, adapters, tokens):
    mixture, requests, timers = next(iter(servers.values())).mixture, requests_for(adapters, tokens), {}
    # Each step has other experts, so none finds its own in the L2.
    steps = [mixture.inputs(tokens) for _ in range(8 if tokens <= 256 else 2)]

    def run(server, last):
        for inputs in steps:
            last[:] = [server.experts(*inputs)]

    for has_lora, own in ((False, [(None, count) for _, count in requests]), (True, requests)):
        expected = mixture.expected(*steps[-1], rows_of(own))
        for side, server in servers.items():
            _select(server, own)
            plain = server.experts_without_lora() if side == "Host" and not has_lora else nullcontext()
            with plain, server.running(capturing=True, base_only=not has_lora):
                timers[side, has_lora] = graph_timer(partial(run, server, last := []))
            timers[side, has_lora]()
            mixture.assert_right(last[0], expected)

    def timed():
        for server in servers.values():
            _select(server, requests)
        times = {name: time / len(steps) for name, time in in_turns(timers, rounds=11).items()}
        row = {"Model": model, "Tokens": tokens}
        for side in SIDES:
            row |= {f"{side}, no LoRA": times[side, False], f"{side}'s tax": times[side, True] - times[side, False]}
        return row

    return timed


def report(rows):
    theirs, ours = (sum(row[f"{side}'s tax"] for row in rows) for side in SIDES)
    notes = [
        f"- Our taxes sum to {ours:.0f}, which is {ours / theirs:.2f} of the host's {theirs:.0f}.",
        "- The host's compiled sorts are left out of its times, and ours are in.",
    ]
    if HOST == "vllm":
        notes.append("- vLLM's activation and sum are torch's here, which slows its layer and not its tax.")
    return Report(f"{HOST}'s expert layer on {torch.cuda.get_device_name()}", rows, notes)
