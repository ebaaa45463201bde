"""The fitted cost model: its choices on models that the fit never saw, the fit itself, pools and devices."""

import statistics
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from helpers import ROOT
from opweave.codegen.target import TARGETS, cuda_target
from opweave.costing import fitting, timings
from opweave.costing.samples import LEFT_OUT
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.op import program_for
from opweave.schedules.choices import Overrides
from opweave.schedules.contraction.estimates import WEIGHTS
from opweave.schedules.contraction.traffic import Traffic
from opweave.testing import Case

H100, FILE = TARGETS["sm_90a"], ROOT / "generated/timings.jsonl"
TIMINGS = timings.read(FILE)


@pytest.mark.parametrize(("has_experts", "count"), [(False, 30), (True, 7)])
def test_choices_for_models_left_out_of_the_fit_are_near_the_best(has_experts, count):
    own = [timing for timing in TIMINGS if timing.sample.has_experts == has_experts]
    even = [fitting.regrets(timing)[0] for timing in own if timing.sample.model in LEFT_OUT]
    assert len(even) >= count
    assert statistics.geometric_mean(even) <= 1.05 and max(even) <= 1.3


def test_the_file_is_written_as_it_is_read():
    assert "".join(timing.line() for timing in TIMINGS) == FILE.read_text()


def test_the_fit_computes_the_planners_estimates_and_finds_a_changed_weight():
    found = list(fitting.points([one for one in TIMINGS if one.sample.op == "add_lora"][:5]))
    model = fitting.Model(found)
    estimates = [point.others + sum(counts.microseconds for counts in point.counted) for point in found]
    weights = torch.tensor([WEIGHTS[form][name] for form, name in model.names], dtype=torch.float64)
    assert model.microseconds(weights).tolist() == pytest.approx(estimates)

    weights[model.names["stream", "cluster_merge"]] *= 3
    slower = [replace(point, microseconds=time) for point, time in zip(found, model.microseconds(weights).tolist())]
    assert fitting.fitted(slower)["stream"]["cluster_merge"] > 2 * WEIGHTS["stream"]["cluster_merge"]


def planned(target=H100, **sizes):
    case = Case(BUILT_IN["lora_linear"], **{"T": 128, "K": 2560, "slices": (4096, 1024, 1024), "R": 32} | sizes)
    return program_for(case.op, case.arguments("meta"), target, Overrides(uses_tables=False))


def test_a_large_pool_leaves_the_product_to_the_library():
    assert [planned(T=64, L=2).body, planned(L=32).body] == [0, 2]


def test_a_pools_rank_counts_where_ranks_are_given():
    assert [planned(T=32, L=8, R=rank, ranks="given").body > 0 for rank in (16, 256)] == [False, True]


def test_zipf_traffic():
    assert Traffic.zipf(22, 3).counts == (12, 6, 4)
    assert Traffic.zipf(22, 3).tiles(8) == 4


def properties(name, memory_clock, bus):
    return SimpleNamespace(
        name=name, major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=227 * 1024,
        clock_rate=1980000, memory_clock_rate=memory_clock, memory_bus_width=bus,
    )  # fmt: skip


def test_rates_come_from_the_device():
    assert cuda_target(properties(H100.device, 2619000, 5120)) == H100
    h200 = cuda_target(properties("NVIDIA H200", 3201000, 6016))
    assert h200.bytes_per_microsecond == pytest.approx(0.91 * 4.8e6, rel=0.01)
    assert planned(h200, T=1).microseconds < 0.9 * planned(T=1).microseconds
