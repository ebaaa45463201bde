"""The language's numbers in plain Python: integers that wrap, and floats that know how far a kernel's may be."""

import math
import operator
from contextlib import contextmanager

ROUNDOFF = 2.0**-24
MANTISSA_BITS = {"f32": 24, "f16": 11, "bf16": 8}
INTEGER_ENDS = {"i64": (-(2**63), 2**64), "i32": (-(2**31), 2**32), "i8": (-128, 256), "u8": (0, 256)}  # least, count


class Undecided(Exception):
    """Roundings, or elements that nothing has stored, leave the result open."""


class Real:
    __slots__ = ("error", "value")

    def __init__(self, value, error=0.0):
        self.value, self.error = value, error


def real(x):
    return x if type(x) is Real else _rounded(float(x), 0.0)


def _is_exact(value, magnitude):
    """Whether f32 holds every partial sum of such values, in any order."""
    return (magnitude < 2**16 and (value * 256).is_integer()) or (magnitude < 2**24 and value.is_integer())


def _rounded(value, error, roundoffs=1):
    if abs(value) > 1e30 or error > 1e30:
        raise Undecided
    if error or not _is_exact(value, abs(value)):
        error += roundoffs * ROUNDOFF * abs(value) + 1e-37
    return Real(value, error)


def wrapped(value, dtype="i64"):
    least, count = INTEGER_ENDS[dtype]
    return (value - least) % count + least


def _arithmetic(on_integers, error_of):
    def apply(a, b):
        if isinstance(a, int) and isinstance(b, int):
            value = on_integers(a, b)
            return value if -(2**63) <= value < 2**63 else wrapped(value)
        a, b = real(a), real(b)
        return _rounded(on_integers(a.value, b.value), (a.error or b.error) and error_of(a, b))

    return apply


def _comparison(compare):
    def apply(a, b):
        if isinstance(a, int) and isinstance(b, int):
            return compare(a, b)
        a, b = real(a), real(b)
        if abs(a.value - b.value) < 4 * (a.error + b.error):
            raise Undecided
        return compare(a.value, b.value)

    return apply


def _divide(a, b):
    a, b = real(a), real(b)
    if abs(b.value) <= 8 * b.error:
        raise Undecided
    value = a.value / b.value
    return _rounded(value, (a.error + abs(value) * b.error) / (abs(b.value) - b.error) + 8 * ROUNDOFF * abs(value))


def _sum_of_errors(a, b):
    return a.error + b.error


_ordered_loops = []  # that are open


@contextmanager
def regrouping():
    """Inside, a sum may be part of a scan, whose own partial sums round."""
    _ordered_loops.append(None)
    try:
        yield
    finally:
        _ordered_loops.pop()


def _sum(combine):
    plain = _arithmetic(combine, _sum_of_errors)

    def apply(a, b):
        if not _ordered_loops or isinstance(total := plain(a, b), int):
            return plain(a, b)
        magnitude = abs(real(a).value) + abs(real(b).value)
        is_exact = not total.error and all(_is_exact(real(one).value, 2 * magnitude) for one in (a, b))
        return total if is_exact else Real(total.value, total.error + 2 * ROUNDOFF * magnitude)

    return apply


minimum, maximum = _arithmetic(min, _sum_of_errors), _arithmetic(max, _sum_of_errors)
# By the names that the `ast` module has for them.
OPERATORS = {
    "Add": _sum(operator.add),
    "Sub": _sum(operator.sub),
    "Mult": _arithmetic(operator.mul, lambda a, b: (abs(a.value) + a.error) * b.error + abs(b.value) * a.error),
    "Div": _divide,
    "FloorDiv": lambda a, b: wrapped(a // b) if b else 0,
    "Mod": lambda a, b: a % b if b else 0,
    "Pow": pow,
    "LShift": lambda a, b: wrapped(a << (b & 63)),
    "RShift": lambda a, b: a >> (b & 63),
    "BitAnd": lambda a, b: False if a is False else a & b(),  # a failed test spares the loads after it
    "BitOr": operator.or_,
    "BitXor": operator.xor,
    "Invert": lambda a: not a if isinstance(a, bool) else ~a,
    "USub": lambda a: wrapped(-a) if isinstance(a, int) else Real(-real(a).value, real(a).error),
    "Lt": _comparison(operator.lt),
    "LtE": _comparison(operator.le),
    "Gt": _comparison(operator.gt),
    "GtE": _comparison(operator.ge),
    "Eq": _comparison(operator.eq),
    "NotEq": _comparison(operator.ne),
}


def absolute(x):
    return wrapped(abs(x)) if isinstance(x, int) else Real(abs(real(x).value), real(x).error)


def cdiv(a, b):
    return wrapped(-(-a // b)) if b else 0


def tanh(x):
    return _rounded(math.tanh(real(x).value), real(x).error + 32 * ROUNDOFF)


def exp(x):
    if (x := real(x)).error > 0.1 or x.value > 60:
        raise Undecided
    return _rounded(value := math.exp(x.value), value * (1.2 * x.error + (32 + 2 * abs(x.value)) * ROUNDOFF))


def log(x):
    if (x := real(x)).value <= 8 * x.error:
        raise Undecided
    return _rounded(value := math.log(x.value), 1.2 * x.error / x.value + 32 * ROUNDOFF * (1 + abs(value)))


def total(terms):
    terms = list(terms)
    if all(isinstance(term, int) for term in terms):
        return wrapped(sum(terms))
    terms = [real(term) for term in terms]
    magnitude, error = sum(abs(term.value) for term in terms), sum(term.error for term in terms)
    if error or not all(_is_exact(term.value, magnitude) for term in terms):
        error += (len(terms) + 4) * ROUNDOFF * magnitude
    return _rounded(math.fsum(term.value for term in terms), error)


def logsumexp(terms):
    if not (terms := list(map(real, terms))):
        raise Undecided
    top = max(term.value for term in terms)
    value = top + math.log(sum(math.exp(term.value - top) for term in terms))
    return Real(value, max(term.error for term in terms) + ROUNDOFF * (128 + len(terms) + 8 * abs(top)))


def best(scores, count):
    """The positions of the highest, and of two equal ones the lower first."""
    order = sorted(range(len(scores)), key=lambda at: -getattr(scores[at], "value", scores[at]))
    for rank, at in enumerate(order[: max(count, 0)]):
        for other in order[rank + 1 :]:
            OPERATORS["Lt"](scores[other], scores[at])  # which raises if a rounding could decide
    return order[: max(count, 0)]


def softmax_weights(scores, sink):
    every = [real(score) for score in scores + [sink] * (sink is not None)]
    top, doubt = max(score.value for score in every), max(score.error for score in every)
    if doubt > 0.1:
        raise Undecided
    shares = [math.exp(score.value - top) for score in every]
    whole, relative = sum(shares), 3 * doubt + ROUNDOFF * (64 + len(every) + 8 * max(abs(one.value) for one in every))
    return [Real(share / whole, share / whole * relative + 1e-30) for share in shares[: len(scores)]]


def cast(dtype, x):
    """A kernel may round a float here or skip it, so the value stays and its error grows."""
    if dtype in MANTISSA_BITS:
        x, bits = real(x), MANTISSA_BITS[dtype]
        if dtype == "f16" and abs(x.value) + x.error > 6e4:
            raise Undecided
        is_held = not x.error and math.ldexp(math.frexp(x.value)[0], bits).is_integer()
        return (
            x if is_held else Real(x.value, x.error + (abs(x.value) + x.error) * 2.0**-bits + 2e-7 * (dtype == "f16"))
        )
    if isinstance(x, int):
        return wrapped(x, dtype)
    x, (least, count) = real(x), INTEGER_ENDS[dtype]
    if math.trunc(x.value - 4 * x.error) != math.trunc(x.value + 4 * x.error):
        raise Undecided
    return min(max(math.trunc(x.value), least), least + count - 1)
