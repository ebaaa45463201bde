"""`QuantWeight`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..ops import quant_experts, quant_weights
from ..runtime.op import Op
from . import checkpoint, files, nf4, readers, rounding, stacks
from .given import Given
from .stored import Stored

Scheme = Literal["int2", "int4", "int8", "fp8", "mxfp4", "nvfp4", "nf4"]


class QuantWeight:
    """A linear layer's weight [N, K], or a stack of experts [E, N, K], repacked once for the kernels.

    Make one with a class method. Tensors with a leading axis of E give a stack. Where a reader takes `group_size`, it
    may be left out if the shapes allow only one.
    """

    def __init__(self, stored: Stored, /) -> None:
        if not isinstance(stored, Stored):
            raise ArgumentError("make a QuantWeight with quantize(), load() or a from_*() method")
        self._stored = stored.on(stored.tensors["codes"].device)
        self._addresses = stored.scheme, *(tensor.data_ptr() for tensor in self._stored.tensors.values())
        torch.zeros(1, device=self.device)  # its tensors are frozen(), so a kernel must follow the last that wrote them
        if stored.experts is not None:
            quant_experts.declare_with(stored.scheme)

    @classmethod
    def from_gptq(
        cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None = None, bits: int = 4,
        version: int = 1, *, group_size: int | None = None,
    ) -> QuantWeight:  # fmt: skip
        """Version 1 stores each zero point less one, and version 2 as it is. `g_idx` may be in act-order."""
        reader = partial(readers.gptq, bits=bits, version=version, group_size=group_size)
        return cls(stacks.read(Given("from_gptq"), reader, qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx))

    @classmethod
    def from_awq(cls, qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None) -> QuantWeight:
        """From the GEMM layout."""
        reader = partial(readers.awq, group_size=group_size)
        return cls(stacks.read(Given("from_awq"), reader, qweight=qweight, qzeros=qzeros, scales=scales))

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> QuantWeight:
        """From bytes [N, K / 32, 16] and E8M0 scales [N, K / 32]."""
        return cls(stacks.read(Given("from_mxfp4"), readers.mxfp4, 3, blocks=blocks, scales=scales))

    @classmethod
    def from_nvfp4(cls, weight: Tensor, scale: Tensor, global_scale: Tensor) -> QuantWeight:
        """From bytes [N, K / 2], E4M3 scales [N, K / 16] and a scale that multiplies them all, as ModelOpt has."""
        tensors = {"weight": weight, "scale": scale, "global_scale": global_scale}
        return cls(stacks.read(Given("from_nvfp4"), readers.nvfp4, 2, **tensors))

    @classmethod
    def from_nf4(
        cls, weight: Tensor, absmax: Tensor, shape: Sequence[int], block_size: int = nf4.USUAL_BLOCK,
        quant_map: Tensor | None = None,
    ) -> QuantWeight:  # fmt: skip
        """From one matrix as bitsandbytes packs it, with a float for each block. `quant_map` replaces NF4's levels."""
        return cls(nf4.read(Given("from_nf4"), weight, absmax, shape, block_size, quant_map))

    @classmethod
    def from_fp8(
        cls,
        weight: Tensor,
        scale: Tensor,
        block_size: Sequence[int] | None = None,
        *,
        input_scale: Tensor | None = None,
    ) -> QuantWeight:
        """`scale` multiplies. There is one in all, one a row, or one a block of `block_size` rows and columns.

        A stack has that for each expert, and keeps the caller's tensors with no copy.
        """
        given, reader = Given("from_fp8"), readers.fp8_stack if stacks.is_stack(weight) else readers.fp8
        return cls(readers.with_input_scale(given, reader(given, weight, scale, block_size), input_scale))

    @classmethod
    def from_compressed_tensors(
        cls, weight: Tensor, weight_scale: Tensor, weight_zero_point: Tensor | None = None, *,
        weight_shape: Tensor | Sequence[int] | None = None, weight_g_idx: Tensor | None = None,
        input_scale: Tensor | None = None, bits: int | None = None, group_size: int | None = None,
        block_size: Sequence[int] | None = None, weight_global_scale: Tensor | None = None,
    ) -> QuantWeight:  # fmt: skip
        """`weight` is `weight_packed` (int32, by default of 4 bits, or FP4 bytes), or an int8 or FP8 `weight`."""
        given = Given("from_compressed_tensors")
        reader = partial(readers.compressed_tensors, bits=bits, group_size=group_size, block_size=block_size)
        if stacks.is_stack(weight) and not stacks.is_stack(weight_shape, 1):  # one shape serves all experts
            weight_shape = weight_shape.tolist() if isinstance(weight_shape, Tensor) else weight_shape
        stored = stacks.read(
            given, reader, weight=weight, weight_scale=weight_scale, weight_zero_point=weight_zero_point,
            weight_shape=weight_shape, weight_g_idx=weight_g_idx, weight_global_scale=weight_global_scale,
        )  # fmt: skip
        return cls(readers.with_input_scale(given, stored, input_scale))

    @classmethod
    def from_matmul_nbits(
        cls, b: Tensor, scales: Tensor, zero_points: Tensor | None = None, g_idx: Tensor | None = None, *,
        K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0, weight_prepacked: int = 0,
    ) -> QuantWeight:  # fmt: skip
        """From the inputs and attributes of onnxruntime's MatMulNBits. `accuracy_level` changes nothing."""
        given = Given("from_matmul_nbits")
        given.choice("weight_prepacked", weight_prepacked, [0])
        return cls(readers.matmul_nbits(given, b, scales, zero_points, g_idx, K, N, bits, block_size))

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | os.PathLike[str],
        layer: str,
        *,
        expert: int | None = None,
        device: torch.device | str = "cpu",
    ) -> QuantWeight:
        """From a folder with config.json and safetensors files, as in `layer="model.layers.0.mlp.down_proj"`.

        PREFIX.experts.gate_up_proj and PREFIX.experts.down_proj give stacks, even if the files have a layer for each
        expert, and `expert` picks one of a stack. A bias is no part of the weight.
        """
        return cls(checkpoint.read(Path(folder), layer, expert, device))

    @classmethod
    def quantize(
        cls, dense: Tensor, scheme: Scheme = "int4", *,
        group_size: int | None = None, block_size: Sequence[int] | None = None, symmetric: bool = True,
    ) -> QuantWeight:  # fmt: skip
        """Round [N, K] or [E, N, K]. By default int2 and int4 have groups of 128, NF4 of 64, and 8 bits whole rows."""
        reader = partial(
            rounding.quantized, scheme=scheme, group_size=group_size, block_size=block_size, symmetric=symmetric
        )
        return cls(stacks.read(Given("quantize"), reader, dense=dense))

    @classmethod
    def stack(cls, experts: Sequence[QuantWeight | Sequence[QuantWeight]]) -> QuantWeight:
        """From a weight [N, K] for each expert, or a pair (gate, up) whose rows are joined with their own scales."""
        given = Given("stack")
        if not isinstance(experts, Sequence) or not experts:
            raise given.error(f"experts is {experts!r:.60}, expected a list of one or more weights")

        def matrix(expert: int) -> Stored:
            parts: Sequence[Any] = one if isinstance(one := experts[expert], list | tuple) and one else [one]
            for part in parts:
                if not isinstance(part, QuantWeight) or len(part.shape) != 2:
                    raise given.error(f"expert {expert} has {part!r:.60}, expected a QuantWeight [N, K]")
            return stacks.joined(given, {f"part {at} of expert {expert}": one._stored for at, one in enumerate(parts)})

        return cls(stacks.stacked(given, len(experts), matrix))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> QuantWeight:
        return cls(files.load(Path(path))).to(device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file, whole or not at all."""
        files.save(self._stored, Path(path))

    def to(self, device: torch.device | str | int) -> QuantWeight:
        if isinstance(device, torch.dtype):
            raise ArgumentError("QuantWeight.to takes a device; the weight serves x of any float dtype as it is")
        return type(self)(self._stored.on(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values that a product with x of that dtype uses."""
        stored = self._stored
        if stored.experts is None:
            return _values(stored, dtype)
        first = _values(stored.matrix(0), dtype)
        values = first.expand(self.shape).clone()
        for expert in range(1, stored.experts):
            values[expert] = _values(stored.matrix(expert), dtype)
        return values

    def _as_experts(self, name: str) -> tuple[str, int, tuple[Any, ...]]:
        """Its scheme, its number of experts and its view's arguments."""
        stored = self._stored
        if stored.experts is None:
            raise ArgumentError(f"moe.experts: {name} is one matrix {list(self.shape)}, expected a stack [E, N, K]")
        return stored.scheme, stored.experts, stored.arguments

    def _lora_call(self, x: Tensor, *rest: Any) -> tuple[Op, tuple[Any, ...]]:
        self._check_depth("lora_linear", x)
        stored = self._stored
        return quant_weights.LORA_LINEAR[stored.scheme], (x, *stored.arguments, stored.tensors.get("order"), *rest)

    def _quantizing_lora_call(self, x: Tensor, activations: str, *rest: Any) -> tuple[Op, tuple[Any, ...]]:
        self._check_depth("lora_linear", x)
        return quant_weights.LORA_LINEAR_W8A8, (x, *self._stored.arguments, *rest, *self._quantizing(activations))

    def _quantizing(self, activations: str | None) -> tuple[Tensor | None, str]:
        """The checkpoint's input scale if it is for that type, and the spec's name for the way."""
        stored = self._stored
        if not activations or (activations == "fp8") != (stored.scheme == "fp8"):
            return None, activations or "none"
        input_scale = stored.tensors.get("input_scale")
        has_blocks = stored.group == quant_weights.ACTIVATION_GROUP < stored.depth
        return input_scale, "fp8_groups" if activations == "fp8" and has_blocks and input_scale is None else activations

    def _check_depth(self, caller: str, x: Tensor) -> None:
        """The op cannot, since several depths have the same number of words."""
        if self._stored.experts is not None:
            raise ArgumentError(
                f"{caller}: the weight is a stack of experts {list(self.shape)}, expected [N, K]; moe.experts takes it"
            )
        if not isinstance(x, Tensor):
            raise ArgumentError(f"{caller}: x is a {type(x).__name__}, expected a tensor")
        if x.dim() == 0 or x.shape[-1] != self._stored.depth:
            raise ArgumentError(
                f"{caller}: x has shape {list(x.shape)}, expected a last axis of {self._stored.depth} (from the weight)"
            )

    @property
    def scheme(self) -> str:
        return self._stored.scheme

    @property
    def shape(self) -> torch.Size:
        stored = self._stored
        matrix = stored.columns, stored.depth
        return torch.Size(matrix if stored.experts is None else (stored.experts, *matrix))

    @property
    def group_size(self) -> int:
        return self._stored.group

    @property
    def device(self) -> torch.device:
        return self._stored.tensors["codes"].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._stored.tensors.values())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has addresses of its own. Its tensors go as bytes, since `pickle` cannot read back torch's FP8."""
        tensors = self._stored.tensors
        as_bytes = {name: one.view(torch.uint8) if one.itemsize == 1 else one for name, one in tensors.items()}
        stored = replace(self._stored, tensors=as_bytes, is_borrowed=False)
        return _copy, (stored, {name: one.dtype for name, one in tensors.items()})

    def __repr__(self) -> str:
        return f"<QuantWeight {self.scheme} {list(self.shape)} in groups of {self.group_size} on {self.device}>"


def _values(matrix: Stored, dtype: torch.dtype) -> Tensor:
    values: Tensor = quant_weights.DENSE[matrix.scheme](*matrix.arguments, matrix.depth, dtype)
    order = matrix.tensors.get("order")
    return values if order is None else values[:, order.argsort()]


def _copy(stored: Stored, dtypes: Mapping[str, torch.dtype]) -> QuantWeight:
    return QuantWeight(replace(stored, tensors={name: one.view(dtypes[name]) for name, one in stored.tensors.items()}))
