"""Multi-LoRA: each row of a batch goes through its own adapter.

T is tokens, K and N are widths, L is slots, R the pool's rank and S slices. Index -1 means no adapter. Weights may be
3-D or [L, 1, ., .].
"""

from collections.abc import Sequence as _Sequence
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any
from typing import Literal as _Literal

import torch as _torch
from torch import Tensor as _Tensor

from .errors import ArgumentError as _ArgumentError
from .errors import BadValueError as _BadValueError
from .ops import lora as _specs
from .runtime.op import Op as _Op
from .runtime.routing import Plan, route

if _TYPE_CHECKING:  # importing it traces the quantized specs
    from .quant import QuantWeight

__all__ = [
    "Plan", "add_lora", "bgmv_expand", "bgmv_expand_slice", "bgmv_shrink", "lora_linear", "route",
    "sgemm_lora_a_fwd", "sgemm_lora_b_fwd", "sgmv_expand", "sgmv_expand_slice", "sgmv_shrink",
]  # fmt: skip


def add_lora(
    y: _Tensor,
    x: _Tensor,
    a: _Tensor | _Sequence[_Tensor],
    b: _Tensor | _Sequence[_Tensor],
    plan: Plan | _Tensor,
    *,
    slices: _Sequence[int] | None = None,
    ranks: _Tensor | None = None,
    scales: _Tensor | None = None,
) -> None:
    """Add each row's LoRA term to y [T, N], in place.

    x is [T, K]. a is [L, S * R, K] with slice s at row s * R, and b is [L, N, R]; either may be a tuple with one tensor
    per slice. `plan` comes from `route`, or is the [T] indices themselves. `slices` are the S widths that sum to N.
    `ranks` and `scales` are [L] or [L, S].
    """
    _specs.add_lora(y, x, a, b, plan, _widths_of(b) if slices is None else slices, ranks, scales)


def lora_linear(
    x: _Tensor,
    weight: "_Tensor | QuantWeight",
    a: _Tensor | _Sequence[_Tensor],
    b: _Tensor | _Sequence[_Tensor],
    plan: Plan | _Tensor,
    *,
    bias: _Tensor | None = None,
    slices: _Sequence[int] | None = None,
    ranks: _Tensor | None = None,
    scales: _Tensor | None = None,
    column_scales: _Tensor | None = None,
    lora_bias: _Tensor | None = None,
    activations: _Literal["fp8"] | None = None,
) -> _Tensor:
    """Return column_scale * (x W^T + scale * ((x A^T) B^T + lora_bias)) + bias as [T, N], with each row's own adapter.

    weight is [N, K] or a `QuantWeight`, bias is [N], and DoRA's `column_scales` and `lora_bias` are [L, N]. The rest is
    as in `add_lora`. A row with no adapter, and a slice of rank 0, get x W^T + bias. With an FP8 weight,
    `activations` quantizes x for the base product as `quant.linear` does.
    """
    slices = _widths_of(b) if slices is None else slices
    rest = a, b, plan, slices, bias, ranks, scales, column_scales, lora_bias
    op, arguments = _linear_call(x, weight, rest) if activations is None else _fp8_call(x, weight, activations, rest)
    y: _Tensor = op(*arguments)
    return y


def _linear_call(x: _Tensor, weight: "_Tensor | QuantWeight", rest: tuple[_Any, ...]) -> tuple[_Op, tuple[_Any, ...]]:
    """The spec for this kind of weight, and its arguments."""
    quantized = getattr(weight, "_lora_call", None)
    return (_specs.lora_linear, (x, weight, *rest)) if quantized is None else quantized(x, *rest)


def _fp8_call(x: _Tensor, weight: _Any, activations: str, rest: tuple[_Any, ...]) -> tuple[_Op, tuple[_Any, ...]]:
    if activations != "fp8":
        raise _ArgumentError(f"lora_linear: activations is {activations!r}, expected None or 'fp8'")
    if (scheme := getattr(weight, "scheme", "dense")) != "fp8":
        raise _ArgumentError(f"lora_linear: activations='fp8' takes an FP8 QuantWeight, and weight is {scheme}")
    call: tuple[_Op, tuple[_Any, ...]] = weight._quantizing_lora_call(x, activations, *rest)
    return call


def _widths_of(b: _Tensor | _Sequence[_Tensor]) -> tuple[int, ...]:
    parts = b if isinstance(b, (tuple, list)) else (b,)
    # Anything but weights is left for the op to name.
    return tuple([part.shape[-2] if isinstance(part, _Tensor) and part.dim() > 1 else 0 for part in parts])


def bgmv_shrink(
    inputs: _Tensor,
    lora_a_weights: _Tensor | None = None,
    output_tensor: _Tensor | None = None,
    lora_indices_tensor: _Tensor | Plan | None = None,
    scaling: float = 1.0,
    *,
    lora_b_weights: _Tensor | None = None,
) -> None:
    """Overwrite output_tensor[:, :R] with scaling * inputs A^T, and with zeros in rows that have no adapter.

    The weights are [L, R, K]. vLLM's back ends name them `lora_a_weights` or `lora_b_weights`, and both work here.
    """
    if lora_b_weights is not None:
        if lora_a_weights is not None:
            raise _ArgumentError("bgmv_shrink: lora_b_weights is another name for lora_a_weights; give one of them")
        lora_a_weights = lora_b_weights
    _specs.bgmv_shrink(inputs, lora_a_weights, output_tensor, lora_indices_tensor, scaling)


def bgmv_expand(
    inputs: _Tensor,
    lora_b_weights: _Tensor,
    output_tensor: _Tensor,
    lora_indices_tensor: _Tensor | Plan,
    add_inputs: bool = True,
) -> None:
    """Add or write inputs B^T to the columns that output_tensor and the weights [L, N, R] both have.

    Rows with no adapter are left alone. One row of inputs, or one index, serves all rows.
    """
    _specs.bgmv_expand(inputs, lora_b_weights, output_tensor, lora_indices_tensor, add_inputs)


def bgmv_expand_slice(
    inputs: _Tensor,
    lora_b_weights: _Tensor,
    output_tensor: _Tensor,
    lora_indices_tensor: _Tensor | Plan,
    slice_offset: int,
    slice_size: int,
    add_inputs: bool = True,
) -> None:
    """As `bgmv_expand`, into output_tensor[:, slice_offset : slice_offset + slice_size]."""
    _specs.bgmv_expand_slice(
        inputs, lora_b_weights, output_tensor, lora_indices_tensor, slice_offset, slice_size, add_inputs
    )


def sgmv_shrink(
    inputs: _Tensor,
    lora_a_weights: _Tensor,
    output_tensor: _Tensor,
    b_seq_start_loc: _Tensor,
    seq_len_tensor: _Tensor,
    lora_indices_tensor: _Tensor,
    batches: int,
    max_seq_length: int,
    token_nums: int,
    scaling: float,
) -> None:
    """As `bgmv_shrink`, with one index per sequence. As in vLLM, only the lengths and indices say where they lie."""
    _specs.sgmv_shrink(inputs, lora_a_weights, output_tensor, seq_len_tensor, lora_indices_tensor, scaling)


def sgmv_expand(
    inputs: _Tensor,
    lora_b_weights: _Tensor,
    output_tensor: _Tensor,
    b_seq_start_loc: _Tensor,
    seq_len_tensor: _Tensor,
    lora_indices_tensor: _Tensor,
    batches: int,
    max_seq_length: int,
    token_nums: int,
    add_inputs: bool = False,
) -> None:
    """As `bgmv_expand`, with one index per sequence."""
    _specs.sgmv_expand(inputs, lora_b_weights, output_tensor, seq_len_tensor, lora_indices_tensor, add_inputs)


def sgmv_expand_slice(
    inputs: _Tensor,
    lora_b_weights: _Tensor,
    output_tensor: _Tensor,
    b_seq_start_loc: _Tensor,
    seq_len_tensor: _Tensor,
    lora_indices_tensor: _Tensor,
    batches: int,
    max_seq_length: int,
    token_nums: int,
    slice_offset: int,
    slice_size: int,
    add_inputs: bool = False,
) -> None:
    """As `bgmv_expand_slice`, with one index per sequence."""
    _specs.sgmv_expand_slice(
        inputs, lora_b_weights, output_tensor, seq_len_tensor, lora_indices_tensor, slice_offset, slice_size, add_inputs
    )


def sgemm_lora_a_fwd(
    inputs: _Tensor,
    weights: _Tensor,
    weight_indices: _Tensor,
    seg_len_tensor: _Tensor,
    lora_ranks: _Tensor,
    scaling_tensor: _Tensor,
    num_slices: int = 1,
) -> _Tensor:
    """Return scaling * inputs A^T as [T, S * R]. A row has its adapter's S * rank columns first, and then zeros.

    The weights are [L, S * R, K], packed the same way. The four metadata tensors may be on the CPU.
    """
    if _are_empty_weights(inputs, weights):
        return inputs.new_zeros(inputs.shape[0], 0)
    metadata = _beside(
        "sgemm_lora_a_fwd",
        inputs,
        weight_indices=weight_indices,
        seg_len_tensor=seg_len_tensor,
        lora_ranks=lora_ranks,
        scaling_tensor=scaling_tensor,
    )
    output: _Tensor = _specs.sgemm_lora_a_fwd(inputs, weights, *metadata, num_slices)
    return output


def sgemm_lora_b_fwd(
    inputs: _Tensor,
    weights: _Tensor,
    weight_indices: _Tensor,
    seg_len_tensor: _Tensor,
    lora_ranks: _Tensor,
    slice_offsets: _Tensor,
    base_output: _Tensor | None = None,
) -> _Tensor:
    """Add inputs B^T to `base_output`, or to new zeros of width slice_offsets[-1], and return that.

    Slice s reads the inputs from column s * rank, and writes columns slice_offsets[s] to slice_offsets[s + 1]. The
    weights are [L, N, R]. The four metadata tensors may be on the CPU. Without `base_output`, offsets on a GPU make the
    call wait for them.
    """
    if base_output is None:
        if not (isinstance(inputs, _Tensor) and inputs.dim() == 2):
            raise _ArgumentError(f"sgemm_lora_b_fwd: inputs is {_described(inputs)}, expected a tensor [T, C]")
        base_output = inputs.new_zeros(inputs.shape[0], _last_offset(slice_offsets, weights))
    if _are_empty_weights(inputs, weights) or (isinstance(slice_offsets, _Tensor) and slice_offsets.shape == (0,)):
        return base_output
    metadata = _beside(
        "sgemm_lora_b_fwd",
        inputs,
        weight_indices=weight_indices,
        seg_len_tensor=seg_len_tensor,
        lora_ranks=lora_ranks,
        slice_offsets=slice_offsets,
    )
    _specs.sgemm_lora_b_fwd(inputs, weights, *metadata, base_output)
    return base_output


def _described(value: object) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, _Tensor) else f"a {type(value).__name__}"


def _are_empty_weights(inputs: _Tensor, weights: _Tensor) -> bool:
    return isinstance(weights, _Tensor) and not weights.numel() and isinstance(inputs, _Tensor) and inputs.dim() == 2


def _last_offset(offsets: _Tensor, weights: _Tensor) -> int:
    if not (isinstance(offsets, _Tensor) and offsets.dim() == 1 and offsets.dtype in (_torch.int32, _torch.int64)):
        raise _ArgumentError(f"sgemm_lora_b_fwd: slice_offsets is {_described(offsets)}, expected integers [S + 1]")
    if offsets.is_cuda and _is_capturing(offsets):
        raise _ArgumentError("sgemm_lora_b_fwd: base_output is needed in a CUDA graph, which cannot read slice_offsets")
    width = offsets[-1].item() if offsets.shape[0] else 0
    if _torch.compiler.is_compiling():
        _torch._check(width >= 0)
    elif width < 0 or (
        isinstance(weights, _Tensor) and weights.dim() > 1 and weights.numel() and width > weights.shape[-2]
    ):
        raise _BadValueError(f"sgemm_lora_b_fwd: slice_offsets ends at {width}, expected 0 to the weights' width")
    return width  # type: ignore[return-value]


def _is_capturing(tensor: _Tensor) -> bool:
    return tensor.is_cuda and not _torch.compiler.is_compiling() and _torch.cuda.is_current_stream_capturing()


def _beside(caller: str, inputs: _Tensor, **metadata: _Tensor) -> list[_Tensor]:
    """Copy the metadata that is on the CPU to the inputs' device, without waiting for it."""
    moved = []
    for name, tensor in metadata.items():
        if isinstance(tensor, _Tensor) and tensor.is_cpu and isinstance(inputs, _Tensor) and not inputs.is_cpu:
            if _is_capturing(inputs):
                raise _ArgumentError(
                    f"{caller}: {name} is on cpu, expected {inputs.device} while a CUDA graph is captured"
                )
            # The clone is pageable, so the copy has read it when it returns, and the caller may reuse its own.
            tensor = tensor.clone().to(inputs.device, non_blocking=True)
        moved.append(tensor)
    return moved
