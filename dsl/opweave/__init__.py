"""A kernel compiler: short Python specs become CUDA and SYCL kernels for torch tensors.

The names here, in `opweave.lora`, `opweave.quant`, `opweave.attention`, `opweave.lsh`,
`opweave.integrations.onnx`, `opweave.integrations.transformers`, `opweave.testing` and `opweave.tune` are public.
Every other module is private.
"""

from .errors import (
    ArgumentError,
    BackendError,
    BadValueError,
    CompileError,
    OpweaveError,
    ScheduleError,
    SlowKernelWarning,
    SpecError,
)
from .lang.control import amax, amin, bucket_sort, grid, library, ragged, require, softmax, span, sum, when, where
from .lang.functions import (
    bits,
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
    e2m1,
    e4m3,
    e5m2,
    e8m0,
    extent,
    f16,
    f32,
    fill,
    frozen,
    grouped,
    i4,
    i8,
    i32,
    i64,
    index,
    lengths,
    offsets,
    one_of,
    optional,
    packed,
    split,
    u2,
    u4,
    u8,
    unit_axis,
    widths,
)
from .lang.values import Size, Value
from .lang.views import View, view
from .runtime.op import Op, batch_invariant, op, strict
from .runtime.routing import Plan, route
from .runtime.tables import TuningWarning

__version__ = "0.1.0"

__all__ = [
    "ArgumentError", "BackendError", "BadValueError", "CompileError", "DType", "Float", "In", "InOut", "Int", "Op",
    "OpweaveError", "Out", "Plan", "ScheduleError", "Size", "SlowKernelWarning", "SpecError", "Static", "TuningWarning",
    "Value", "View", "amax", "amin", "batch_invariant", "bf16", "bits", "broadcast", "bucket_sort", "cast", "cdiv",
    "cos", "e2m1", "e4m3", "e5m2", "e8m0", "empty", "erf", "exp", "extent", "f16", "f32", "fill", "floor", "frozen",
    "grid", "grouped", "i4", "i8", "i32", "i64", "index", "lengths", "library", "log", "maximum", "minimum", "offsets",
    "one_of", "op", "optional", "packed", "ragged", "require", "rint", "route", "rsqrt", "sigmoid", "sin", "softmax",
    "span", "split", "sqrt", "strict", "sum", "tanh", "temp", "u2", "u4", "u8", "unit_axis", "view", "when", "where",
    "widths", "zeros",
]  # fmt: skip
