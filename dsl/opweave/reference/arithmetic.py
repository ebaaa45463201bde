"""float64 values that carry a bound on how far a kernel's value may be from them.

The bound is zero for as long as nothing can round, so small integers must come out exactly.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ir.dtypes import F32, DType
from ..ir.nodes import MATH
from . import codes

F32_ROUNDOFF = 2.0**-24
_MATH_ULPS, _DIVISION_ULPS = 16, 2.5  # OpenCL's limits, which are looser than CUDA's
_EXACT_INTEGERS = 2.0**24
_FP8_ROUNDOFF, _FP8_EXACT_INTEGERS = 2.0**-10, 2.0**13  # an H100 keeps about 14 bits while it adds FP8 products


@dataclass(frozen=True)
class Bounded:
    value: Tensor
    error: Tensor | None = None  # None is zero everywhere. For a condition, non-zero means "either"

    @property
    def slack(self) -> Tensor:
        return self.value.new_zeros((), dtype=torch.float64) if self.error is None else self.error


def _bounded(value: Tensor, error: Tensor) -> Bounded:
    # A NaN in the bound comes from inf - inf or 0 * inf, where the value itself says enough.
    return Bounded(value, error.nan_to_num(0.0, torch.inf) if error.any() else None)


def rounded(x: Bounded, dtype: DType) -> Bounded:
    """A kernel may round here or skip it, so the value stays and the bound grows."""
    if dtype.kind == "int":
        return Bounded(x.value.to(dtype.torch).long(), x.error)
    if dtype.is_narrow:  # which no kernel skips
        return _stepwise(lambda value: codes.decoded(codes.encoded(value, dtype), dtype), x)
    info = torch.finfo(dtype.torch)
    is_exact = (x.value.to(dtype.torch) == x.value) & (x.slack == 0)
    reach = x.value.abs() + x.slack
    step = torch.where(reach > info.max, torch.inf, (reach + info.tiny) * (info.eps / 2))
    return _bounded(x.value, x.slack + torch.where(is_exact | ~x.value.isfinite(), 0.0, step))


def code_of(x: Bounded, dtype: DType) -> Bounded:
    code = codes.encoded(x.value, dtype)
    if x.error is None:
        return Bounded(code)
    is_sure = codes.encoded(x.value - x.error, dtype) == codes.encoded(x.value + x.error, dtype)
    return _bounded(code, torch.where(is_sure | (x.error == 0), 0.0, torch.inf).double())


def truncated(x: Bounded, dtype: DType) -> Bounded:
    limits = torch.iinfo(dtype.torch)
    whole = _stepwise(torch.trunc, x)
    value = whole.value.nan_to_num(0.0).clamp(limits.min, limits.max)
    return Bounded(torch.where(value >= limits.max, limits.max, value.long()), whole.error)


def select(test: Bounded, a: Bounded, b: Bounded) -> Bounded:
    value = torch.where(test.value, a.value, b.value)
    if test.error is None and a.error is None and b.error is None:
        return Bounded(value)
    either = (a.value.double() - b.value.double()).abs() + a.slack + b.slack
    return _bounded(value, torch.where(test.slack > 0, either, torch.where(test.value, a.slack, b.slack)))


def reduced(how: str, terms: Bounded, live: Tensor, axis: int, is_fp8: bool = False) -> Bounded:
    is_float = terms.value.is_floating_point()
    ends = (-torch.inf, torch.inf) if is_float else (-(2**63), 2**63 - 1)
    values = torch.where(live, terms.value, 0 if how == "sum" else ends[how == "min"])
    errors = None if terms.error is None else torch.where(live, terms.error, 0.0).expand_as(values)
    if how != "sum":
        best = (values.amax if how == "max" else values.amin)(axis, keepdim=True)
        return Bounded(best, None if errors is None else errors.amax(axis, keepdim=True))
    total = Bounded(values.sum(axis, keepdim=True), None if errors is None else errors.sum(axis, keepdim=True))
    if not is_float:
        return total
    magnitude = values.abs().sum(axis, keepdim=True) + total.slack
    is_small = magnitude <= (_FP8_EXACT_INTEGERS if is_fp8 else _EXACT_INTEGERS)
    is_exact = (values == values.round()).all(axis, keepdim=True) & is_small & (total.slack == 0)
    # The worst case for any order is one roundoff per term, which would hide a dropped term of a long sum. Errors of
    # random sign grow as the root; the factor leaves room for tensor cores, which truncate.
    roundoff = (4 * values.shape[axis] ** 0.5 + 4) * F32_ROUNDOFF + is_fp8 * _FP8_ROUNDOFF
    return _bounded(total.value, total.slack + torch.where(is_exact, 0.0, roundoff * magnitude))


def _stepwise(function: Callable[[Tensor], Tensor], x: Bounded) -> Bounded:
    """For a monotonic function, the bound is its change across the input's bound."""
    value = function(x.value)
    if x.error is None:
        return Bounded(value)
    changes = [(function(x.value + side) - value).abs() for side in (x.error, -x.error)]
    error = torch.maximum(*changes)
    return _bounded(value, torch.where(error.isnan() & value.isfinite(), torch.inf, error))


def _approximate(x: Bounded, ulps: float) -> Bounded:
    """The result of a function that is not rounded correctly, and that may flush a subnormal result."""
    size, tiny = x.value.abs().nan_to_num(0.0, 0.0), torch.finfo(torch.float32).tiny
    flushed = torch.where(size < 2 * tiny, size, 0.0)
    return rounded(_bounded(x.value, x.slack + 2 * ulps * F32_ROUNDOFF * size + flushed), F32)


def _times(size: Tensor, slack: Tensor) -> Tensor:
    """Zero times an unbounded error is no error."""
    return (size * slack).nan_to_num(0.0, torch.inf)


def _guarded_division(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: torch.where(b == 0, 0, divide(a, torch.where(b == 0, 1, b)))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div, "neg": torch.neg, "abs": torch.abs,
    "floordiv": _guarded_division(torch.floor_divide), "mod": _guarded_division(torch.remainder),
    "min": torch.minimum, "max": torch.maximum,
    "and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor, "not": torch.logical_not,
    "shl": lambda a, b: a << (b & 63), "shr": lambda a, b: a >> (b & 63),
    "lt": torch.lt, "le": torch.le, "eq": torch.eq, "ne": torch.ne,
    "int": Tensor.long, "float": Tensor.double,
    "exp": torch.exp, "log": torch.log, "sqrt": torch.sqrt, "rsqrt": torch.rsqrt, "tanh": torch.tanh, "erf": torch.erf,
    "exp2": torch.exp2, "expm1": torch.expm1, "log2": torch.log2, "log1p": torch.log1p,
    "sin": torch.sin, "cos": torch.cos, "floor": torch.floor, "rint": torch.round,
}  # fmt: skip


def apply(op: str, *operands: Bounded) -> Bounded:
    if op == "pow":
        return _power(*operands)
    function, a, b = _FUNCTIONS[op], operands[0], operands[-1]
    if op in ("floor", "rint"):
        return _stepwise(function, a)
    if op in MATH:
        x = Bounded(function(a.value), a.error) if op in ("sin", "cos") else _stepwise(function, a)
        return _approximate(x, _MATH_ULPS)
    value = function(*(operand.value for operand in operands))
    is_exact = all(operand.error is None for operand in operands)
    result = Bounded(value) if is_exact else _bounded(value, _propagated(op, a, b, value))
    if op == "div":
        return _approximate(result, _DIVISION_ULPS)
    return rounded(result, F32) if value.is_floating_point() and op in ("add", "sub", "mul", "float") else result


def _power(base: Bounded, exponent: Bounded) -> Bounded:
    if not base.value.is_floating_point():
        value = torch.pow(base.value, exponent.value.clamp(min=0))
        return _bounded(value, _propagated("pow", base, exponent, value))
    along_base = _stepwise(lambda value: torch.pow(value, exponent.value), base)
    along_exponent = _stepwise(lambda value: torch.pow(base.value, value), exponent)
    error = torch.where(base.slack > 0, along_base.slack, 0.0) + torch.where(
        exponent.slack > 0, along_exponent.slack, 0.0
    )
    return _approximate(_bounded(along_base.value, error), _MATH_ULPS)


def regrouped(total: Bounded, a: Bounded, b: Bounded) -> Bounded:
    """A sum in a recurrence, which a scan may take in another order. Its partial sums are up to twice as large."""
    magnitude = a.value.abs() + b.value.abs()
    is_whole = (a.value == a.value.round()) & (b.value == b.value.round()) & (total.slack == 0)
    is_exact = (is_whole & (2 * magnitude <= _EXACT_INTEGERS)) | ~magnitude.isfinite()
    return _bounded(total.value, total.slack + torch.where(is_exact, 0.0, 4 * F32_ROUNDOFF * magnitude))


def _propagated(op: str, a: Bounded, b: Bounded, value: Tensor) -> Tensor:
    if op in ("neg", "abs", "not", "int", "float"):
        return a.slack
    if op in ("add", "sub"):
        return a.slack + b.slack
    if op in ("min", "max"):
        return torch.maximum(a.slack, b.slack)
    if op == "mul":
        error = _times(a.value.abs() + a.slack, b.slack) + _times(b.value.abs(), a.slack)
        # A float without a bound may have overflowed, and zero times that is NaN.
        return torch.where((a.slack + b.slack).isinf(), torch.inf, error) if value.is_floating_point() else error
    if op == "div":
        return (a.slack + value.abs() * b.slack) / (b.value.abs() - b.slack).clamp(min=0)
    doubt = a.slack + b.slack
    if op in ("lt", "le", "eq", "ne"):
        return ((doubt > 0) & ((a.value - b.value).abs() <= doubt)).double()
    return torch.where(doubt > 0, 1.0 if value.dtype == torch.bool else torch.inf, 0.0).double()
