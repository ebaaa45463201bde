"""Planning takes about as long as a spec is large. It counts calls, which the machine's load does not change."""

import sys

import pytest
import torch

import opweave as ow
from opweave.codegen.target import TARGETS
from opweave.runtime.op import program_for
from opweave.testing import evaluate

T, N = ow.Size(runtime=True), ow.Size()


def binary_search(steps, y, x, ids):
    for t in ow.span(T):
        low = 0
        for bit in range(steps):
            low = ow.where(x[t, low + bit] <= y[t, 0], low + bit, low)
        y[t, 0] = low


def choices_that_share_a_load(steps, y, x, ids):
    for t in ow.span(T):
        value = x[t, ids[t]]
        for step in range(steps):
            value = ow.where(ids[t] > step, value + x[t, ids[t] + step], value * 2)
        y[t, 0] = value


def shared_conditions(steps, y, x, ids):
    for t in ow.span(T):
        test = ids[t] > 0
        for step in range(steps):
            test = (test & (x[t, ids[t] + step] > 0)) | (test & (t > step))
        with ow.when(test):
            y[t, 0] = 1


def hash_rounds(steps, y, x, ids):
    for t in ow.span(T):
        state = t + ids[t]
        for _ in range(steps):
            state = state * state + (state >> 7)
        y[t, 0] = x[t, state % N]


def clamped_again(steps, y, x, ids):
    for t, n in ow.grid(T, N):
        at = n
        for step in range(steps):
            at = ow.minimum(at + step, ow.maximum(at - 1, 0))
        y[t, n] = x[t, at]


def squares_in_a_product(steps, y, x, ids):
    def power(value):
        for _ in range(steps):
            value = value * value
        return value

    for t, n in ow.grid(T, N):
        y[t, n] = ow.sum(power(x[t, k]) * x[0, (n + k) % N] for k in ow.span(N))


def newton_steps(steps, y, x, ids):
    for t in ow.span(T):
        value = x[t, ids[t]]
        for _ in range(steps):
            value = value - ow.sum(x[t, k] * value for k in ow.span(N))
        y[t, 0] = value


def plain_stores(steps, y, x, ids):
    for t in ow.span(T):
        for column in range(5 * steps):
            y[t, column] = x[t, column] + 1


def slices_of_one_row(steps, y, x, ids):
    for t in ow.span(T):
        for part in range(5 * steps):
            for k in ow.span(4):
                y[t, 4 * part + k] += x[t, k] * ow.sum(x[t, n] for n in ow.span(N))


def stores_that_interleave(steps, y, x, ids):
    for t in ow.span(T):
        for part in range(5 * steps):
            y[0, 128 * t + part] = x[t, part]


def temps_in_a_row(steps, y, x, ids):
    temps = [ow.temp(ow.f32[T, N]) for _ in range(5 * steps)]
    for t in ow.span(T):
        for source, target in zip([x, *temps], [*temps, y]):
            for n in ow.span(N):
                target[t, n] = source[t, N - 1 - n] + 1


def statistics_in_a_row(steps, y, x, ids):
    temps = [ow.temp(ow.f32[T, N]) for _ in range(5 * steps)]
    for source, target in zip([x, *temps], [*temps, y]):
        for t, n in ow.grid(T, N):
            target[t, n] = source[t, n] - ow.amax(source[t, k] for k in ow.span(N))


def calls_to_plan(body, steps):
    def spec(y: ow.InOut = ow.f32[T, N], x: ow.In = ow.f32[T, N], ids: ow.In = ow.i32[T]):
        body(steps, y, x, ids)

    def count(*_):
        nonlocal calls
        calls += 1

    calls, arguments = 0, (torch.zeros(2, 512), torch.zeros(2, 512), torch.zeros(2).int())
    sys.setprofile(count)
    try:
        op = ow.op(spec)
        assert program_for(op, arguments, TARGETS["sm_90a"]).source()
        evaluate(op, *arguments)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    "body",
    [
        binary_search, choices_that_share_a_load, shared_conditions, hash_rounds, clamped_again, squares_in_a_product,
        newton_steps, plain_stores, slices_of_one_row, stores_that_interleave, temps_in_a_row, statistics_in_a_row,
    ],
)  # fmt: skip
@pytest.mark.slow
def test_twice_the_spec_takes_about_twice_the_work(body):
    calls_to_plan(body, 1)  # which loads the templates
    assert calls_to_plan(body, 16) < 3 * calls_to_plan(body, 8)
