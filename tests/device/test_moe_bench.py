"""The benchmarks of experts, at toy sizes and without the servers."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from opweave.bench import moe, moe_peers
from opweave.bench import moe_workload as ways
from opweave.bench.lora import Bench
from opweave.testing import MismatchError

TOY, CPU = ways.Model("toy", 8, 2, 128, 128), torch.device("cpu")


@pytest.fixture
def bench(device):
    made = Bench(torch.device(device))
    made.bandwidth = 1e3
    with torch.no_grad():
        yield made


@pytest.mark.slow
def test_the_grid_and_skewed_routing(bench):
    report = moe.grid(bench, [moe.Cell(TOY, 8)])
    (row,) = report.rows
    assert {"Floor", "opweave", "Adapters' floor", "opweave's tax"} <= row.keys()
    assert any("SGLang was not found" in note for note in report.notes) == (bench.device != CPU)
    (hot,) = moe.uneven(bench, [moe.Cell(TOY, 8, "One hot set")]).rows
    assert hot["Floor"] == 2 * 3 * 128 * 128 * 2 / 1e3 < row["Floor"]
    if bench.device == CPU:
        assert hot["Speed-up"] == hot["grouped_mm"] / hot["opweave"]


@pytest.mark.slow
def test_quantized_experts(bench, monkeypatch):
    monkeypatch.setattr(moe, "load_humming", lambda: None)
    report = moe.quantized(bench, [moe.Cell(TOY, 1, scheme="int4")])
    assert report.rows[0]["Floor"] == pytest.approx(2 * 3 * 128 * 128 * (0.5 + 2 / 128) / 1e3)
    assert ("- Humming was not found." in report.notes) == (bench.device != CPU)


def test_a_contender_that_leaves_out_the_adapters_is_not_timed():
    layer = ways.Layer(TOY, CPU)
    entry = moe.Entry("peer", lambda: lambda step: partial(layer.expected, step, has_lora=False))
    steps = layer.steps(8, "Even")[:2]
    assert moe.measure(layer, steps, [entry, entry]).keys() == {"peer"}
    with pytest.raises(MismatchError, match="peer is off by"):
        moe.measure(layer, steps, [replace(entry, has_lora=True)])


def test_no_step_meets_the_experts_of_the_steps_before():
    ids = torch.cat([step.ids for step in ways.Layer(moe.QWEN, CPU).steps(1, "Even")])
    assert ids.flatten().sort().values.tolist() == list(range(128))


@pytest.mark.parametrize(
    ("routing", "least", "most"), [("Even", 16, 32), ("Zipf", 150, 230), ("One hot set", 256, 256)]
)
def test_the_busiest_experts_tokens(routing, least, most):
    ids = ways.Layer(moe.QWEN, CPU).steps(256, routing)[0].ids
    assert least <= ids.flatten().bincount().max() <= most
    assert ids.sort().values.diff().all()


def test_the_sort_that_stands_in_for_the_servers():
    pairs, experts, length = moe_peers.in_blocks(torch.tensor([[2, 0], [2, -1], [1, 2]], dtype=torch.int32), 2, 4)
    assert (pairs.tolist(), experts.tolist(), length.item()) == ([1, 6, 4, 6, 0, 2, 5, 6, 6, 6], [0, 1, 2, 2, -1], 8)


def test_the_taxes_are_summed_over_the_cells_that_have_both():
    rows = [{"vLLM's tax": 10, "opweave's tax": 1}, {"vLLM's tax": 30, "opweave's tax": 9}, {"opweave's tax": 99}]
    assert moe.grid_notes(rows) == ["- Over 2 cells, our taxes sum to 0.25 of vLLM's."]
