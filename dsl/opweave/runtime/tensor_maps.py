"""Describes tensors to sm_90's copy engine."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache

from cuda.bindings import driver

from ..codegen.module import TensorMap
from ..errors import BackendError

NO_MAP = bytes(128)
_MOST_ADDRESSES = 1024  # a model's layers share a prepared call, and each has its own weight
# Later releases of cuda-bindings have enums that cannot be indexed by name.
_TYPES = {size: getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}") for size in (1, 2, 4)}
_SWIZZLES = {
    size: getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{size}B' if size else 'NONE'}")
    for size in (0, 32, 64, 128)
}


def encoder(wanted: TensorMap, shape: Sequence[int], strides: Sequence[int]) -> Callable[[int], bytes]:
    """A function from the tensor's address to its map."""
    size = wanted.tensor.element.size
    sizes = [driver.cuuint64_t(shape[axis]) for axis in wanted.axes]
    # An axis of size 1 may have any stride.
    steps = [driver.cuuint64_t(strides[axis] * size if shape[axis] > 1 else 16) for axis in wanted.axes[1:]]
    box = [driver.cuuint32_t(length) for length in (*wanted.box, *[1] * (len(shape) - 2))]
    ones = [driver.cuuint32_t(1)] * len(shape)

    @lru_cache(_MOST_ADDRESSES)
    def encode(address: int) -> bytes:
        if 0 in shape:  # then no tile reads it
            return NO_MAP
        status, encoded = driver.cuTensorMapEncodeTiled(
            _TYPES[size], len(shape), address, sizes, steps, box, ones,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES[wanted.swizzle],
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )  # fmt: skip
        if status:
            raise BackendError(f"CUDA reported {status.name} for {wanted}, with shape {shape} and strides {strides}")
        return ctypes.string_at(encoded.getPtr(), len(NO_MAP))

    return encode
