"""Which stages scatter or gather, which body a size gets, and what is refused."""

import pytest

import opweave as ow
from embedding_gradient import embedding_gradient
from opweave.codegen.target import TARGETS
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.binding import bind
from opweave.runtime.op import program_for
from opweave.schedules.choices import NO_OVERRIDES
from opweave.testing import Case

H100, N, T = TARGETS["sm_90a"], ow.Size(), ow.Size(runtime=True)
PLAIN, WEIGHTED = BUILT_IN["bucket_sums"], BUILT_IN["weighted_bucket_sums"]


def planned(case):
    return program_for(case.op, case.arguments("meta"), H100)


def test_a_scatter_takes_the_place_of_its_zero_fill():
    assert [kernel.skeleton.name for kernel in planned(Case(embedding_gradient)).sources] == ["SortBuckets", "Gather"]


@pytest.mark.parametrize(
    ("case", "schedules"),
    [
        (Case(PLAIN, Q=16, K=16), ["gather"]),
        (Case(PLAIN, Q=512, K=512), ["sort", "gather"]),
        (Case(PLAIN, Q=4096, K=4096), ["scatter", "scatter", "gather"]),
        (Case(PLAIN, Q=4096, K=4096, C=2**24), ["sort", "gather"]),
        (Case(WEIGHTED, Q=16, K=16), ["gather"]),
    ],
    ids=repr,
)
def test_the_size_chooses_the_body(case, schedules):
    assert [kernel.schedule for kernel in planned(case).kernels] == schedules


def test_the_hash_keeps_its_steps_out_of_memory():
    program = planned(Case(BUILT_IN["hash_codes"]))
    assert len(program.kernels) == 1 and all(tensor.role != "temp" for tensor in program.arguments.tensors)


@pytest.mark.parametrize(
    "op", [PLAIN, WEIGHTED, BUILT_IN["hash_codes"], embedding_gradient], ids=lambda op: op.__name__
)
def test_every_access_is_proved_so_a_cpu_call_needs_no_evaluator(op):
    assert not op._variants.get(bind(op._spec, Case(op).arguments("meta")), H100, NO_OVERRIDES).needs_access_check


@ow.op
def added(table: ow.InOut = ow.f32[N, 64], x: ow.In = ow.f32[T, 64], rows: ow.In = ow.index(N)[T]):
    for t, d in ow.grid(T, 64):
        table[rows[t], d] += x[t, d]


@pytest.mark.parametrize(("count", "schedule"), [(8, "loops"), (4096, "scatter")])
def test_a_few_rows_do_not_visit_a_whole_large_table(count, schedule):
    assert planned(Case(added, N=10**6, T=count)).kernels[-1].schedule == schedule


def test_a_refusal_says_why():
    @ow.op
    def pairs(table: ow.InOut = ow.f32[N, N], rows: ow.In = ow.index(N)[N], columns: ow.In = ow.index(N)[N]):
        for n in ow.span(N):
            table[rows[n], columns[n]] += 1.0

    assert "more than one index" in planned(Case(pairs)).kernels[0].refusals["scatter"]


def sorts_in_a_loop(x: ow.InOut = ow.i32[N]):
    for _ in ow.span(N):
        ow.bucket_sort(lambda n: x[n], [N], 4)


def sorts_by_a_float(x: ow.InOut = ow.i32[N]):
    ow.bucket_sort(lambda n: x[n] / 2, [N], 4)


def writes_to_a_sort(x: ow.InOut = ow.i32[N]):
    order, _ = ow.bucket_sort(lambda n: x[n], [N], 4)
    order[0] = 1


@pytest.mark.parametrize(
    ("spec", "message"),
    [(sorts_in_a_loop, "outside all loops"), (sorts_by_a_float, "a key"), (writes_to_a_sort, "result of a sort")],
)
def test_a_mistake_with_a_sort_is_named(spec, message):
    with pytest.raises(ow.SpecError, match=message):
        ow.op(spec)
