"""Each spec of the gallery computes what torch does."""

import pytest
import torch

from opweave.bench import gallery
from opweave.bench.gallery_workload import EXHIBITS, IN_ORDER, specs
from opweave.codegen.target import TARGETS
from opweave.planner.slowness import slowness_of
from opweave.runtime.binding import bind
from opweave.runtime.op import program_for


@pytest.mark.parametrize(
    "exhibit", {one.spec: one for one in reversed(EXHIBITS + IN_ORDER)}.values(), ids=lambda one: one.spec
)
def test_a_spec_agrees_with_torch(device, exhibit):
    gallery.checked(exhibit, torch.device(device))  # which raises if they differ


@pytest.mark.parametrize("exhibit", EXHIBITS + IN_ORDER, ids=lambda one: one.name)
def test_no_case_is_slow_on_an_h100(exhibit):
    case = exhibit.case()
    program = program_for(case.op, arguments := case.arguments("meta"), TARGETS["sm_90a"])
    assert slowness_of(program, bind(case.op._spec, arguments).sizes) == []


def test_every_spec_is_timed(cpu):
    assert {exhibit.spec for exhibit in EXHIBITS + IN_ORDER} == specs().keys()
    (row,) = gallery.against_torch(torch.device(cpu), EXHIBITS[:1]).rows
    assert row["Speed-up"] == row["Eager"] / row["opweave"] > 0


def test_a_convolutions_taps_are_copied_asynchronously():
    case = next(one for one in EXHIBITS if one.spec == "conv2d").case()
    (source,) = program_for(case.op, case.arguments("meta"), TARGETS["sm_90a"]).sources
    assert source.constants["LEFT_ASYNC"]
