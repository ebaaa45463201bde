"""Memory safety rests on the prover never claiming too much."""

import itertools

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from opweave.analysis.bounds import Facts
from opweave.analysis.conflicts import determined
from opweave.ir import nodes
from opweave.ir.nodes import const, evaluate, make
from opweave.ir.program import Loop

T, I, J = nodes.size(nodes.Symbol("T")), nodes.var("i"), nodes.var("j")
FACTS = Facts().within(Loop(I, T), Loop(J, const(3)))
POINTS = [{T.payload: t, I.payload: i, J.payload: j} for t in range(7) for i in range(t) for j in range(3)]

expressions = st.recursive(
    st.sampled_from([T, I, J, *map(const, [*range(-2, 5), 2**62, 2**63 - 1, -(2**63)])]),
    lambda inner: st.builds(
        make, st.sampled_from(["add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "shr"]), inner, inner
    ),
    max_leaves=5,
)
comparisons = st.builds(make, st.sampled_from(["lt", "le", "ne", "eq"]), expressions, expressions)


@seed(0)
@settings(max_examples=1000, deadline=None, database=None)
@given(comparisons, comparisons)
def test_what_is_proved_is_true(premise, claim):
    if FACTS.given([premise]).proves(claim):
        assert all(evaluate(claim, point) for point in POINTS if evaluate(premise, point))


def test_the_digits_of_a_loop_over_two_run_time_sizes_are_in_range():
    length = nodes.size(nodes.Symbol("S"))
    high, low = make("floordiv", I, length), make("mod", I, length)
    exact, longer = (Facts().within(Loop(I, make("add", make("mul", T, length), const(more)))) for more in (0, 1))
    for claim in make("lt", high, T), make("lt", low, length):
        assert exact.proves(claim) and not longer.proves(claim)
    assert not exact.proves(make("lt", make("add", high, const(1)), T))


@seed(0)
@settings(max_examples=500, deadline=None, database=None)
@given(expressions)
def test_a_ceiling_is_never_passed(value):
    if ceiling := FACTS.ceiling(value):
        assert all(evaluate(value, point) <= evaluate(ceiling, point) for point in POINTS)


@seed(0)
@settings(max_examples=500, deadline=None, database=None)
@given(st.lists(expressions, min_size=1, max_size=2))
def test_a_determined_variable_never_differs_at_one_element(indices):
    for variable, size in itertools.product(determined(indices, FACTS), range(7)):
        seen = {}
        for point in (point for point in POINTS if point[T.payload] == size):
            element = tuple(evaluate(index, point) for index in indices)
            assert seen.setdefault(element, point[variable.payload]) == point[variable.payload]


@seed(0)
@settings(max_examples=1000, deadline=None, database=None)
@given(st.sampled_from(["add", "sub", "mul", "floordiv", "mod", "or", "xor", "shl"]), expressions, expressions)
def test_a_value_stays_within_its_limits(op, left, right):
    low, high = FACTS.limits.of(value := make(op, left, right))
    assert all(low <= evaluate(value, point) <= high for point in POINTS)


def test_nothing_is_proved_of_what_may_wrap():
    assert FACTS.proves(make("le", const(0), nodes.mul(I, const(2**31))))
    assert not FACTS.proves(make("le", const(0), nodes.mul(I, const(2**40))))
    assert determined([nodes.mul(I, const(2**62))], FACTS) == set()


def test_the_usual_flat_index_is_proved():
    flat = nodes.add(nodes.mul(I, const(3)), J)
    assert FACTS.proves(make("lt", flat, nodes.mul(T, const(3))))
    assert determined([flat], FACTS) == {I, J}
