"""A kernel compiler: short Python specs become CUDA and SYCL kernels for torch tensors.

The names here, in `opweave.lora`, `opweave.testing` and `opweave.tune` are public. Every other module is private.
"""

from .errors import ArgumentError, BackendError, BadValueError, CompileError, OpweaveError, ScheduleError, SpecError
from .lang.control import amax, amin, grid, library, ragged, require, span, sum, when, where
from .lang.functions import (
    cast,
    cdiv,
    cos,
    erf,
    exp,
    floor,
    log,
    maximum,
    minimum,
    rint,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
)
from .lang.tensors import empty, temp, zeros
from .lang.types import (
    DType,
    Float,
    In,
    InOut,
    Int,
    Out,
    Static,
    bf16,
    broadcast,
    extent,
    f16,
    f32,
    fill,
    grouped,
    i32,
    i64,
    index,
    lengths,
    offsets,
    one_of,
    optional,
    split,
    unit_axis,
    widths,
)
from .lang.values import Size, Value
from .runtime.op import Op, batch_invariant, op
from .runtime.routing import Plan, route
from .runtime.tables import TuningWarning

__version__ = "0.1.0"

__all__ = [
    "ArgumentError", "BackendError", "BadValueError", "CompileError", "DType", "Float", "In", "InOut", "Int", "Op",
    "OpweaveError", "Out", "Plan", "ScheduleError", "Size", "SpecError", "Static", "TuningWarning", "Value", "amax",
    "amin", "batch_invariant", "bf16", "broadcast", "cast", "cdiv", "cos", "empty", "erf", "exp", "extent", "f16",
    "f32", "fill", "floor", "grid", "grouped", "i32", "i64", "index", "lengths", "library", "log", "maximum", "minimum",
    "offsets", "one_of", "op", "optional", "ragged", "require", "rint", "route", "rsqrt", "sigmoid", "sin", "span",
    "split", "sqrt", "sum", "tanh", "temp", "unit_axis", "when", "where", "widths", "zeros",
]  # fmt: skip
