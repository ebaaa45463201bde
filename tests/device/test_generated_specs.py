"""Seeded and short. `make fuzz-specs` runs longer."""

import re

import pytest

from opweave.codegen import function
from opweave.gradients.rules import RULES
from opweave.testing import MismatchError
from specs.search import search
from specs.statements import STATEMENTS, integers
from specs.trial import FORMS, Trial


def by_name(statement):
    return statement.__name__


def test_a_few_generated_specs_agree_with_plain_python(device):
    assert search(device, 6, 12, shrink=False)["passed"] >= 2


@pytest.mark.slow
@pytest.mark.parametrize("statement", STATEMENTS, ids=by_name)
def test_generated_specs_agree_with_plain_python(device, statement):
    assert search(device, 40, 40, shrink=False, statements=(statement,))["passed"] >= 6


@pytest.mark.slow
def test_the_gradients_of_generated_specs_agree_with_finite_differences(cpu):
    assert search(cpu, 40, 80, shrink=False, forms=("gradients",))["differentiated"] >= 15


def test_a_wrong_rule_for_a_gradient_is_found(cpu, monkeypatch):
    trial = Trial("""
@ow.op
def spec(x: ow.In = ow.f32[N], y: ow.InOut = ow.f32[N]):
    for n in ow.span(N):
        y[n] = y[n] * x[n]
""", sizes={"N": 8})  # fmt: skip
    assert trial.run(("gradients",))["differentiated"]
    monkeypatch.setitem(RULES, "mul", RULES["add"])
    with pytest.raises(MismatchError, match="the gradient of x"):
        trial.run(("gradients",))


def test_a_miscompile_shrinks_to_a_trial_that_can_be_pasted(cpu, monkeypatch):
    monkeypatch.setitem(function._CALLS, "floordiv", "floor_mod")
    with pytest.raises(MismatchError, match="element") as raised:
        search(cpu, 0, 100, statements=(integers,), forms=("cpu",))
    script = re.search(r"(?s)from specs.*?\.run\(.*?\)\)", "\n".join(raised.value.__notes__))[0]
    assert len(script.splitlines()) < 20
    with pytest.raises(MismatchError):
        exec(script, {})
    monkeypatch.undo()
    exec(script, {})


FOUND = {
    "the least of two ceilings": Trial("""
@ow.op
def spec(wild: ow.In = ow.i32[N], y: ow.InOut = ow.f32[N, K]):
    for n in ow.span(N):
        for k in ow.span(ow.maximum(n - 2**60, 0), ow.minimum(wild[n], K)):
            y[n, k] += 1
""", sizes={"N": 8, "K": 4}),
    "a ceiling with a large factor": Trial("""
@ow.op
def spec(y: ow.InOut = ow.i32[T, U]):
    for t in ow.span(T - 3):
        for u in ow.span(ow.minimum(t * 2**32, U)):
            y[t, u] += t
""", sizes={"T": 16, "U": 40}),
    "an empty loop from anywhere": Trial("""
@ow.op
def spec(x: ow.In = ow.f32[N], back: ow.In = ow.i64[T], y: ow.InOut = ow.f32[T, D], u: ow.Int = U):
    for t, d in ow.grid(T, D):
        y[t, d] = ow.sum(x[j] for j in ow.span(ow.maximum(U - back[t], 0), ow.minimum(d, N)))
""", sizes={"T": 1, "U": 16, "N": 0, "D": 32}),
    "keys after a large constant": Trial("""
@ow.op
def spec(q: ow.In = ow.f32[T, K], kv: ow.In = ow.f32[U, K], y: ow.InOut = ow.f32[T, K]):
    for t, d in ow.grid(T, K):
        score = lambda j: ow.sum(q[t, k] * kv[j % U, k] for k in ow.span(K)) / 8
        y[t, d] = ow.sum(p * kv[j % U, d] for j, p in ow.softmax(score, t + 2147483644, t + 2147483648))
""", sizes={"T": 3, "U": 5, "K": 8}),
    "a diagonal, whose step is wider than a vector": Trial("""
@ow.op
def spec(x: ow.In = ow.i64[T], y: ow.InOut = ow.i64[D * D], d: ow.Int = D):
    for i in ow.span(D):
        y[i * D + i] -= ow.sum(x[t] for t in ow.span(T))
""", sizes={"T": 4, "D": 5}),
    "an index that only the epilogue checks": Trial("""
@ow.op
def spec(x: ow.In = ow.f32[U, D], ids: ow.In = ow.index(U)[T, N], at: ow.In = ow.index(1)[T], z: ow.In = ow.f32[1, D]):
    y = ow.zeros(ow.f32[T, D])
    for t, d in ow.grid(T, D):
        y[t, d] = ow.where(x[0, d] <= 0, ow.sum(x[ids[t, j], d] for j in ow.span(N)), z[at[t], d])
    return y
""", sizes={"T": 5, "U": 8, "N": 3, "D": 17}),
}  # fmt: skip


@pytest.mark.parametrize("name", FOUND)
def test_a_spec_that_once_failed(device, name):
    assert FOUND[name].run(FORMS[device])["passed"]


def test_a_gradient_that_copies_one_temp_twice(cpu):
    trial = Trial("""
@ow.op
def spec(y: ow.InOut = ow.f32[T, 8], x: ow.In = ow.f32[4]):
    for t, k in ow.grid(T, 4):
        a, b = y[t, 2 * k + 1] * x[k], y[t, 2 * k]
        y[t, 2 * k + 1] = a - b * x[k]
        y[t, 2 * k] = a + b
""", sizes={"T": 3})  # fmt: skip
    assert trial.run(("gradients",))["differentiated"]
