"""Functions of single values. Floats compute in f32."""

from ..ir.nodes import make
from .trace import mistake
from .types import Element
from .values import Number, Value, apply, convert, derive, lift


def cast(dtype: Element, value: Number) -> Value:
    """Round to `dtype`. Floats become integers by dropping the fraction, and saturate."""
    if not isinstance(dtype, Element) or dtype._refinement:
        raise mistake(f"cast() takes a dtype such as bf16 first, not {dtype!r}")
    lifted = lift(value)
    return derive(make("cast", convert(lifted._node, dtype._dtype.kind), payload=dtype._dtype), lifted)


def minimum(a: Number, b: Number) -> Value:
    return apply("min", a, b)


def maximum(a: Number, b: Number) -> Value:
    return apply("max", a, b)


def cdiv(a: Value | int, b: Value | int) -> Value:
    """Division that rounds up."""
    return (lift(a) + b - 1) // b


def exp(x: Number) -> Value:
    return apply("exp", x)


def log(x: Number) -> Value:
    return apply("log", x)


def sqrt(x: Number) -> Value:
    return apply("sqrt", x)


def rsqrt(x: Number) -> Value:
    return apply("rsqrt", x)


def tanh(x: Number) -> Value:
    return apply("tanh", x)


def erf(x: Number) -> Value:
    return apply("erf", x)


def sin(x: Number) -> Value:
    return apply("sin", x)


def cos(x: Number) -> Value:
    return apply("cos", x)


def floor(x: Number) -> Value:
    return apply("floor", x)


def rint(x: Number) -> Value:
    """The nearest whole number, ties to even."""
    return apply("rint", x)


def sigmoid(x: Number) -> Value:
    return 1 / (1 + exp(-lift(x)))
