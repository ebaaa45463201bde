"""A row's result among other rows, and a captured graph's among other batches."""

import pytest
import torch

import opweave
from helpers import indices
from opweave import lora

SLICES = (512, 256)


def random(*shape, device, dtype=torch.bfloat16):
    return (torch.randn(*shape, device=device) * shape[-1] ** -0.25).to(dtype)


def run(name, x, weight, a, b, plan, y):
    if name == "lora_linear":
        return lora.lora_linear(x, weight, a, b, plan, slices=SLICES)
    lora.add_lora(y := y.clone(), x, a, b, plan, slices=SLICES)
    return y


@pytest.mark.slow
@pytest.mark.parametrize("name", ["add_lora", "lora_linear"])
@pytest.mark.parametrize(("rank", "dtype"), [(16, torch.bfloat16), (64, torch.bfloat16), (16, torch.float32)])
def test_neighbours_do_not_change_a_rows_bits(device, name, rank, dtype):
    width = 4096 if device == "cuda" else 512
    shapes = (2048, width), (768, width), (4, 2 * rank, width), (4, 768, rank), (2048, 768)
    x, weight, a, b, y = (random(*shape, device=device, dtype=dtype) for shape in shapes)
    slots, results = torch.randint(-1, 4, (2048,), device=device), []
    with opweave.batch_invariant():
        for tokens in (2048, 1, 7, 127, 128, 300):
            rows = torch.randperm(2048, device=device)[:tokens]
            plan = lora.route(slots[rows], 4) if tokens % 2 else slots[rows]
            results.append((rows, run(name, x[rows], weight, a, b, plan, y[rows])))
    everything = torch.empty_like(y).index_copy_(0, *results[0])
    for rows, result in results[1:]:
        assert torch.equal(result, everything[rows])


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("add_lora", 8), ("add_lora", 128), ("lora_linear", 8), ("lora_linear", 32), ("lora_linear", 128)],
)
def test_a_graph_of_chained_layers_follows_its_plan_and_its_adapters(cuda, name, tokens):
    """Each kernel starts before the one ahead of it ends, so a read that comes too early would show here."""
    width, slots, layers = sum(SLICES), 8, 32
    weight, a, b = (
        (torch.randn(layers, *shape, device=cuda) * gain * shape[-1] ** -0.5).bfloat16()
        for shape, gain in (((width, width), 1), ((slots, 32, width), 1), ((slots, width, 16), 0.3))
    )
    x, plan = random(tokens, width, device=cuda), lora.route(indices([0] * tokens, cuda), slots)

    def forward():
        now, other = x.clone(), x.clone()
        for layer in range(layers):
            if name == "lora_linear":
                now = lora.lora_linear(now, weight[layer], a[layer], b[layer], plan, slices=SLICES)
            else:
                lora.add_lora(other, now, a[layer], b[layer], plan, slices=SLICES)
                now, other = other, now
        return now

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward()
    differences, changes, last = 0, 0, replayed.clone()
    for step in range(1000):
        batch, slot = torch.randint(-1, slots, (tokens,), device=cuda), step % slots
        a[:, slot].copy_(a[:, slot - 1].flip(-1))
        b[:, slot].neg_()
        plan.update(batch)
        graph.replay()
        differences += (replayed != forward()).any()
        changes += (replayed != last).any()
        last.copy_(replayed)
    assert replayed.isfinite().all()
    assert (int(differences), int(changes)) == (0, 1000)
