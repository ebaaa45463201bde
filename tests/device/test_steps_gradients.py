"""Gradients through `steps`, beside torch's autograd in float64."""

import math

import pytest
import torch

import opweave as ow
import recurring
from differentiated import assert_same_gradients, leaves
from helpers import indices
from opweave import In, InOut, SpecError, f32, span, steps
from opweave.bench.gallery_workload import specs
from opweave.codegen.target import TARGETS
from opweave.ir.nodes import evaluate
from opweave.runtime import training
from opweave.runtime.op import program_for
from opweave.testing import Case, training_cases
from recurring import S, T
from specs.trial import Trial

pytestmark = pytest.mark.filterwarnings("ignore::opweave.SlowKernelWarning")
SELECTIVE_SCAN, DELTA_RULE = specs()["selective_scan"], specs()["gated_delta_rule"]


def linear(a, x):
    h = 0
    return torch.stack([h := factor * h + term for factor, term in zip(a.T, x.T)], 1)


def selective_scan(x, delta, a, into, out_of, skip):
    h, rows = 0, []
    for own, step, b, c in zip(*(one.unbind(1) for one in (x, delta, into, out_of))):
        h = (step[..., None] * a).exp() * h + (step * own)[..., None] * b[:, None]
        rows.append((h * c[:, None]).sum(2) + skip * own)
    return torch.stack(rows, 1)


def delta_rule(*given):
    state, rows = given[-1], []
    for q, k, v, log_decay, rate in zip(*(one.unbind(1) for one in given[:-1])):
        state = state * log_decay.exp()[..., None, None]
        state = state + k[..., None] * (rate[..., None] * (v - (state * k[..., None]).sum(2)))[:, :, None]
        rows.append((state * q[..., None]).sum(2) / q.shape[-1] ** 0.5)
    return torch.stack(rows, 1), state


def written(op, at):
    """The op with a copy of its `InOut` argument, which it also returns."""

    def call(*given):
        returned = op(*given[:at], own := given[at] * 1, *given[at + 1 :])
        return own if returned is None else (returned, own)

    return call


ROWS = [(3, 11)]
CHECKS = {
    "linear": (recurring.linear, linear, ROWS * 2),
    "selective_scan": (SELECTIVE_SCAN, selective_scan, [(2, 7, 3), (2, 7, 3), (3, 4), (2, 7, 4), (2, 7, 4), 3]),
    "delta_rule": (
        written(DELTA_RULE, 5),
        delta_rule,
        [*[(2, 7, 2, 4)] * 2, (2, 7, 2, 3), *[(2, 7, 2)] * 2, (2, 2, 4, 3)],
    ),
    "cumsum": (specs()["cumsum"], lambda x: x.cumsum(1), ROWS),
    "in_place": (written(recurring.in_place, 0), lambda x: x.cumsum(1), ROWS),
    **{
        name: (op := getattr(recurring, name), recurring.IN_TORCH[op], shapes)
        for name, shapes in {
            **dict.fromkeys(["first_apart", "two_branches", "steps_outside", "running_maximum"], ROWS),
            **dict.fromkeys(["compacted", "distribution"], ROWS),
            "in_chunks": [(2, 20)],
            "every_state": [(3, 4), (7, 3), (7, 4)],
            "elman": [(2, 5, 4), (4, 4), (4, 4)],
        }.items()
    },
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_recurrence_gets_torchs_gradients(evaluated, name):
    ours, theirs, shapes = CHECKS[name]
    assert_same_gradients(ours, theirs, leaves(evaluated, *shapes))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "selective_scan", "delta_rule", "cumsum"])
def test_the_kernels_in_their_gpu_forms(gpu_form, name):
    ours, theirs, shapes = CHECKS[name]
    assert_same_gradients(ours, theirs, leaves(gpu_form, *shapes))


@pytest.mark.parametrize("name", ["selective_scan", "delta_rule", "first_apart", "compacted", "elman"])
def test_in_chunks_of_steps(evaluated, monkeypatch, name):
    """Seven steps leave the last of four chunks one, and five leave it none."""
    monkeypatch.setattr(training.Trained, "chunks", lambda *_: 4)
    for op in SELECTIVE_SCAN, DELTA_RULE, recurring.first_apart, recurring.compacted, recurring.elman:
        monkeypatch.setattr(op, "_layouts", {})
    ours, theirs, shapes = CHECKS[name]
    assert_same_gradients(ours, theirs, leaves(evaluated, *shapes))


def test_steps_backwards_with_resets(evaluated):
    def returns(reward, done):
        return linear(0.9 * (~done).double().flip(1), reward.flip(1)).flip(1)

    assert_same_gradients(
        recurring.returns, returns, [*leaves(evaluated, *ROWS), torch.rand(3, 11).to(evaluated) < 0.3]
    )


def test_sequences_end_to_end_with_their_states_in_a_pool(evaluated):
    def pooled(x, starts, slots, pool):
        y, states = [*torch.zeros_like(x)], [*pool]
        for slot, start, stop in zip(slots, starts, starts[1:]):
            for s in range(start, stop) if slot >= 0 else ():
                y[s] = states[slot] = states[slot] / 2 + x[s]
        return torch.stack(y), torch.stack(states)

    x, pool = leaves(evaluated, (12, 3), (5, 3))
    places = indices([0, 4, 4, 7, 11], evaluated), indices([3, 0, -1, 1], evaluated)
    assert_same_gradients(written(recurring.pooled, 3), pooled, [x, *places, pool])


ODD = {
    "a guard on the only use of a state": """
    for s in ow.steps(U):
        for t in ow.span(T):
            h[t, 0] = h[t, 0] + x[t, s]
            with ow.when(s % 3 == 1):
                y[t, s] = h[t, 0]""",
    "a state that decides what is replaced": """
    for t in ow.span(T):
        for s in ow.steps(U):
            h[t, 0] = x[t, s] - h[t, 0] / 2
            with ow.when(h[t, 0] > 0.3):
                y[t, s] = h[t, 0]""",
    "nested steps": """
    for t in ow.span(T):
        for s in ow.steps(1, U):
            for j in ow.steps(s):
                y[t, s] = ow.tanh(y[t, s] + y[t, j] * x[t, j])""",
    "a table": """
    for t in ow.steps(1, T):
        for s in ow.steps(1, U):
            y[t, s] = x[t, s] + ow.log(ow.exp(y[t - 1, s]) + ow.exp(y[t, s - 1]))""",
    "a read that may be of its own element": """
    for t in ow.span(T):
        for s in ow.steps(U):
            h[t, s % 2] = ow.tanh(h[t, s % 3]) + x[t, s] * h[t, s % 2]
            h[t, 2] += h[t, s % 3] * x[t, s]
            y[t, s] = h[t, 0] + h[t, 2]""",
    "points that share a state": """
    for t in ow.span(T):
        for s in ow.steps(U):
            h[0, 0] += x[t, s]
    for t, s in ow.grid(T, U):
        y[t, s] *= h[0, 0]""",
    "a read of the next step's element": """
    for t in ow.span(T):
        for s in ow.steps(1, U - 1):
            y[t, s] = y[t, s - 1] * x[t, s] + ow.tanh(y[t, s + 1])""",
    "tensors that change after the steps": """
    for t in ow.span(T):
        h[t, 0] = x[t, 0]
    for t in ow.span(T):
        for s in ow.steps(1, U):
            y[t, s] = ow.tanh(y[t, s - 1] * h[t, 0]) + x[t, s]
    for t in ow.span(T):
        h[t, 0] = 3
    for t, s in ow.grid(T, U):
        y[t, s] = y[t, s] * y[t, s] * h[t, 0]""",
}


@pytest.mark.parametrize("seed", [0, 2], ids=["whole", "in chunks"])
@pytest.mark.parametrize("name", ODD)
@pytest.mark.parametrize("evaluated", ["evaluator"], indirect=True)
def test_odd_ones_agree_with_finite_differences(cpu, evaluated, name, seed):
    head = "@ow.op\ndef spec(x: ow.In = ow.f32[T, U], y: ow.InOut = ow.f32[T, U]):\n    h = ow.zeros(ow.f32[T, 3])"
    assert Trial(head + ODD[name], {"T": 3, "U": 7}, seed).run(("gradients",))["differentiated"]


def backward_plan(op, **sizes):
    case = training_cases(Case(op, **sizes))[-1]
    return case, program_for(case.op, case.arguments("meta"), TARGETS["sm_90a"])


@pytest.mark.parametrize(
    "op",
    [
        recurring.linear,
        specs()["cumsum"],
        recurring.every_state,
        recurring.pooled,
        *recurring.CUMSUMS,
        SELECTIVE_SCAN,
        DELTA_RULE,
    ],
    ids=lambda op: op.__name__,
)
def test_the_usual_ones_keep_their_states_in_registers(op):
    kernels = [
        one
        for one in backward_plan(op, **({"S": 64} if op in (SELECTIVE_SCAN, DELTA_RULE) else {}))[1].kernels
        if one.schedule == "steps"
    ]
    assert kernels and not any("not from registers" in line for kernel in kernels for line in kernel.details)


def test_long_tapes_are_cut():
    case = training_cases(Case(DELTA_RULE))[-1]
    temps = [one for one in case.op._spec.sample_body.tensors if one.role == "temp"]
    sizes = {symbol: case.sizes[symbol.name] for symbol in case.op._spec.sizes}
    every_state = 2 * 4096 * 32 * 128 * 128
    assert sum(math.prod(evaluate(size, sizes) for size in one.shape) for one in temps) < every_state / 5


@ow.op
def growing(y: InOut = f32[T, S], x: In = f32[T, S], count: In = ow.i32[T]):
    for t in span(T):
        for _ in steps(count[t]):
            y[t, 0] = y[t, 0] * x[t, 0]


def test_steps_without_a_bound_are_refused_with_their_line_before_anything_is_written():
    y, count = torch.ones(3, 11), indices([1, 2, 3])
    with pytest.raises(SpecError, match=r"length has no bound.*\n.*\n +y\[t, 0\] = "):
        growing(y, *leaves("cpu", *ROWS), count)
    assert (y == 1).all()
