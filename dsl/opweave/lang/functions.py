"""Functions of single values. Floats compute in f32."""

from ..analysis.bounds import Facts
from ..ir.dtypes import BOOLEAN, DType
from ..ir.nodes import ZERO, make
from .trace import active, mistake
from .types import Element
from .values import Number, Value, apply, convert, derive, integer, lift


def cast(dtype: Element, value: Number) -> Value:
    """Round to `dtype`. Floats become integers by dropping the fraction, and saturate."""
    if not isinstance(dtype, Element) or dtype._refinement:
        raise mistake(f"cast() takes a dtype such as bf16 first, not {dtype!r}")
    lifted, target = lift(value), trace.known(dtype._dtype) if (trace := active.get()) else dtype._dtype
    if target == BOOLEAN:
        return lifted if lifted._node.kind == "bool" else lifted != 0
    if isinstance(target, DType) and target.bits < 8 and target.kind == "int":
        raise mistake(f"cast() makes no {target.name}; keep an integer in range with minimum() and maximum()")
    return derive(make("cast", convert(lifted._node, target.kind), payload=target), lifted)


def bits(dtype: Element, value: Number) -> Value:
    """The code of `cast(dtype, value)` as an integer, for packing. It takes e2m1, e4m3, e5m2 and e8m0."""
    target, lifted = getattr(dtype, "_dtype", None), lift(value)
    if not (isinstance(target, DType) and target.is_narrow and target.kind == "float"):
        raise mistake("bits() takes e2m1, e4m3, e5m2 or e8m0 first")
    return derive(make("bits", convert(lifted._node, "float"), payload=target), lifted)


def minimum(a: Number, b: Number) -> Value:
    return apply("min", a, b)


def maximum(a: Number, b: Number) -> Value:
    return apply("max", a, b)


def cdiv(a: Value | int, b: Value | int) -> Value:
    """Division that rounds up."""
    trace, plain = active.get(), lift(a) + b - 1
    facts = trace.facts if trace else Facts()
    if plain._node.kind == "float" or (
        facts.proves(make("le", ZERO, integer(b, "a divisor")._node)) and not facts.limits.may_wrap(plain._node)
    ):
        return plain // b  # the prover can bound this form
    return lift(a) // b + (lift(a) % b != 0)


def exp(x: Number) -> Value:
    return apply("exp", x)


def exp2(x: Number) -> Value:
    return apply("exp2", x)


def expm1(x: Number) -> Value:
    return apply("expm1", x)


def log2(x: Number) -> Value:
    return apply("log2", x)


def log1p(x: Number) -> Value:
    return apply("log1p", x)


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
