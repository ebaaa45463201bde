"""Plans for `steps` and `top_k` on an H100."""

from math import prod

import pytest

import opweave as ow
import recurring
from opweave.bench.gallery_workload import specs
from opweave.codegen.target import TARGETS
from opweave.ir.nodes import evaluate, find
from opweave.planner.slowness import slowness_of
from opweave.runtime.binding import bind
from opweave.runtime.op import program_for
from opweave.testing import Case
from recurring import N, T


def planned(op, **settings):
    arguments = Case(op, **settings).arguments("meta")
    return program_for(op, arguments, TARGETS["sm_90a"]), bind(op._spec, arguments).sizes


def scratch_elements(op, **settings):
    program, sizes = planned(op, **settings)
    temps = (tensor for tensor in program.arguments.tensors if tensor.role == "temp")
    return sum(prod(evaluate(size, sizes) for size in tensor.shape) for tensor in temps)


def slowness(op, **settings):
    return "\n".join(map(str, slowness_of(*planned(op, **settings))))


@pytest.mark.parametrize("op", recurring.CUMSUMS, ids=lambda op: op.__name__)
@pytest.mark.parametrize(("rows", "length", "kernels"), [(256, 4096, 1), (1, 128256, 2)])
def test_each_spelling_of_a_cumsum_is_a_scan(op, rows, length, kernels):
    program, _ = planned(op, T=rows, S=length)
    assert [kernel.schedule for kernel in program.kernels] == ["steps"] * kernels
    assert "runs as a scan" in program.kernels[-1].details[-1]


def test_states_need_no_scratch():
    assert scratch_elements(specs()["selective_scan"]) == 0
    assert scratch_elements(specs()["gated_delta_rule"], B=4, S=512) == 0
    assert scratch_elements(recurring.every_state, S=4096, D=8192) == 0


def test_few_channels_are_cut_into_parts():
    program, _ = planned(specs()["selective_scan"], B=1, S=65536, D=256)
    assert program.kernels[-1].config.parts > 1
    assert scratch_elements(specs()["selective_scan"], B=1, S=65536, D=256) <= 2 * 64 * 256 * 16


def test_only_many_steps_share_their_loads_among_points():
    long, brief = (planned(specs()["gated_delta_rule"], B=4, S=length)[0].kernels[0].config for length in (512, 1))
    assert long.repeat > brief.repeat == 1


def test_no_step_repeats_a_logsumexp():
    program, _ = planned(recurring.distribution, T=8, S=32000)
    stages = [stage for kernel in program.kernels if kernel.schedule == "steps" for stage in kernel.stages]
    assert stages and not find("reduce", *(root for stage in stages for root in stage.inputs))


@pytest.mark.parametrize("tokens", [16, 2048])
def test_a_router_is_one_kernel(tokens):
    assert [kernel.schedule for kernel in planned(specs()["router"], T=tokens)[0].kernels] == ["top_k"]


def test_stores_at_a_rows_best_positions_never_collide():
    def marking(place):
        @ow.op
        def marked(x: ow.In = ow.f32[T, N], y: ow.InOut = ow.i32[T, N]):
            for t in ow.span(T):
                for j, e in ow.top_k(lambda e: x[t, e], N, 4):
                    y[t, place(e)] = j

        return len(planned(marked)[0].kernels)

    assert marking(lambda e: e) == 1
    assert marking(lambda e: ow.minimum(e, 3)) > 1


def test_long_work_for_few_threads_warns():
    assert "1 threads take every s in order" in slowness(recurring.compacted, T=1, S=100_000)
    assert slowness(recurring.compacted, T=1, S=1000) == slowness(recurring.compacted, T=100_000, S=100_000) == ""


def test_a_whole_sort_warns():
    assert "reads each row 63 times" in slowness(specs()["best_words"], K=128256)
    assert slowness(specs()["best_words"], K=2048) == ""
