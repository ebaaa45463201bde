"""A mistake in a spec is an error that shows its line, marked `# here` below."""

import builtins
import math
import time

import pytest
import torch

import opweave as ow
from opweave.codegen.target import TARGETS
from opweave.runtime.op import program_for

T, N, LOOSE = ow.Size(runtime=True), ow.Size(), ow.Size()
F, OTHER = ow.DType(), ow.DType()


def unbound_size(y, x):
    for t, _ in ow.grid(T, LOOSE):  # here
        y[t, 0] += x[t, 0]


def unbound_temp(y, x):
    h = ow.temp(F[LOOSE])  # here
    h[0] = 1


def unbound_dtype(y, x):
    for t in ow.span(T):
        y[t, 0] = ow.cast(OTHER, x[t, 0])  # here


def past_the_end(y, x):
    for t, n in ow.grid(T, N):
        y[t, n] = x[t, n + N]  # here


def negative_index(y, x):
    for t in ow.span(T):
        y[t, 0] = x[t, -1]  # here


def unused_loop(y, x):
    for t, n in ow.grid(T, N):
        y[t, 0] = x[t, n]  # here


def halved_index(y, x):
    for t, n in ow.grid(T, N):
        y[t, n // 2] = x[t, n]  # here


def summed_index(y, x):
    for t, i, j in ow.grid(T, 2, 2):
        y[t, i + j] = x[t, i]  # here


def python_if(y, x):
    for t in ow.span(T):
        if x[t, 0] > 0:  # here
            y[t, 0] = 1


def python_max(y, x):
    for t in ow.span(T):
        y[t, 0] = max(x[t, 0], 0)  # here


def python_range(y, x):
    for t in range(T):  # here
        y[t, 0] = 1


def python_sum(y, x):
    for t in ow.span(T):
        y[t, 0] = builtins.sum(x[t, n] for n in ow.span(N))  # here


def python_math(y, x):
    y[0, 0] = math.exp(x[0, 0])  # here


def running_total(y, x):
    total = 0
    for n in ow.span(N):  # here
        total = total + x[0, n]
    y[0, 0] = total


def early_exit(y, x):
    for t in ow.span(T):  # here
        y[t, 0] = 1
        break


def written_input(y, x):
    x[0, 0] = y[0, 0]  # here


def too_few_indices(y, x):
    y[0, 0] = x[0]  # here


def float_index(y, x):
    y[0, 0] = x[0, x[0, 0]]  # here


def neighbour_read(y, x):
    for t, n in ow.grid(T, N - 1):
        y[t, n] = y[t, n + 1]  # here


def cross_iteration(y, x):
    h = ow.temp(F[T, N])
    for t, n in ow.grid(T, N - 1):
        h[t, n] = x[t, n]
        y[t, n] = h[t, n + 1]  # here


def overwritten_value(y, x):
    for t in ow.span(T):
        old = y[t, 0]
        y[t, 0] = 1
        y[t, 1] = old + y[t, 0]  # here


def stale_running_sum(y, x):
    for t in ow.span(T):
        old = y[t, 0]
        for n in ow.span(N):
            y[t, 0] = old + x[t, n]  # here


def old_and_new_value(y, x):
    for t in ow.span(T):
        old = y[t, 0]
        for _ in ow.span(N):
            y[t, 0] += old - y[t, 0]  # here


def partial_sum(y, x):
    total = ow.zeros(F[T])
    for t, n in ow.grid(T, N):
        total[t] += x[t, n]
        y[t, n] = total[t]  # here


def unwritten_temp(y, x):
    h = ow.temp(F[T])
    y[0, 0] = h[0]  # here


def misspelt_name(y, x):
    y[0, 0] = z[0, 0]  # noqa: F821  # here


def unrolled(y, x):
    y[0, 0] = ow.sum(x[0, 0] * i for i in range(1_000_000))  # here


def unrolled_stores(y, x):
    for i in range(1_000_000):
        y[0, i] = 1  # here


def recurrence_in_a_span(y, x):
    for t, n in ow.grid(T, N):
        y[t, n] = ow.where(n > 0, y[t, n - 1], 0) + x[t, n]  # here


def state_in_a_span(y, x):
    h = ow.zeros(F[T])
    for t, n in ow.grid(T, N):
        h[t] = h[t] / 2 + x[t, n]  # here


def state_in_a_variable(y, x):
    h = x[0, 0]
    for n in ow.steps(N):  # here
        h = h / 2 + x[0, n]
        y[0, n] = h


def steps_across_chunks(y, x):
    for c in ow.span(N // 8):
        for i in ow.steps(8):
            y[0, 8 * c + i] = ow.where(c + i > 0, y[0, 8 * c + i - 1], 0) + x[0, i]  # here


def ordered_sum(y, x):
    y[0, 0] = ow.sum(x[0, n] for n in ow.steps(N))  # here


def no_step(y, x):
    for n in ow.span(0, N, 0):  # here
        y[0, n] = 1


def scores_without_a_function(y, x):
    y[0, 0] = ow.argmax(x[0, 0], N)  # here


@ow.op
def doubled(y: ow.InOut = F[T, N], x: ow.In = F[T, N]):
    for t, n in ow.grid(T, N):
        y[t, n] = 2 * x[t, n]


def op_in_a_loop(y, x):
    for _ in ow.span(T):
        doubled(y, x)  # here


def op_that_writes_an_input(y, x):
    doubled(x, y)  # here


def op_with_one_tensor_twice(y, x):
    doubled(y, y)  # here


MISTAKES = {
    recurrence_in_a_span: r"in order, use steps\(\)",
    state_in_a_span: r"steps\(\) for a loop that goes in order",
    state_in_a_variable: r"the Python variable h passes.*keep its state in a temp\(\)",
    steps_across_chunks: "is read while other iterations write y",
    ordered_sum: "a reduction has no order",
    no_step: "step must not be 0",
    scores_without_a_function: r"argmax\(\) takes a function",
    op_in_a_loop: "call it outside all loops",
    op_that_writes_an_input: "doubled: y is written, and x is In",
    op_with_one_tensor_twice: "cannot be another argument too",
    unbound_size: "size LOOSE is unbound",
    unbound_temp: "size LOOSE is unbound",
    unbound_dtype: "dtype variable OTHER",
    past_the_end: "always outside axis 1 of x",
    negative_index: "always outside axis 1 of x",
    unused_loop: r"two iterations store to one element of y: \(t=0, n=0\) and \(t=0, n=1\)",
    halved_index: "two iterations store to one element",
    summed_index: "two iterations store to one element",
    python_if: r"Python's if.*x\[t, 0\].*when\(\)",
    python_max: r"maximum\(\)",
    python_range: r"span\(\), not range\(\)",
    python_sum: "used outside it",
    python_math: "not math's",
    running_total: r"To add over a loop, use opweave's sum\(\)",
    early_exit: "cannot be left early",
    written_input: "x is In",
    too_few_indices: "takes 2 indices, not 1",
    float_index: "must be an integer",
    neighbour_read: "is read while other iterations write y",
    cross_iteration: "different iterations",
    overwritten_value: "overwritten it since",
    stale_running_sum: "an earlier iteration has overwritten it",
    old_and_new_value: "an earlier iteration has overwritten it",
    partial_sum: "different iterations",
    unwritten_temp: "h is read before",
    misspelt_name: "NameError",
    unrolled: "too large",
    unrolled_stores: "too large",
}


@pytest.mark.parametrize("body", MISTAKES, ids=lambda body: body.__name__)
def test_mistake_shows_its_line(body):
    def spec(y: ow.InOut = F[T, N], x: ow.In = F[T, N]):
        body(y, x)

    start = time.monotonic()
    with pytest.raises(ow.SpecError, match=MISTAKES[body]) as raised:
        ow.op(spec)
    assert str(raised.value).endswith("# here")
    assert __file__ in str(raised.value)
    assert time.monotonic() - start < 10


def test_size_that_only_an_optional_argument_has():
    def spec(
        y: ow.InOut = F[N],
        bias: ow.In = ow.optional(F[LOOSE]),  # here
    ):
        y[0] = 1

    with pytest.raises(ow.SpecError, match=r"(?s)bias: the size LOOSE is unbound.*# here"):
        ow.op(spec)


def test_parameter_without_a_type():
    with pytest.raises(ow.SpecError, match="x: annotate each parameter"):
        ow.op(lambda x: None)


def test_returning_an_argument():
    def spec(y: ow.InOut = F[N]):
        y[0] = 1
        return y

    with pytest.raises(ow.SpecError, match="returns tensors from empty"):
        ow.op(spec)


def test_loop_bound_with_no_ceiling():
    @ow.op
    def spec(y: ow.InOut = F[N], count: ow.In = ow.i32[1]):
        for n in ow.span(count[0]):
            y[n] = 1

    with pytest.raises(ow.SpecError, match=r"count\[0\] has no ceiling"):
        program_for(spec, [torch.zeros(4), torch.zeros(1, dtype=torch.int32)], TARGETS["sm_90a"])
