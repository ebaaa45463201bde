"""Runs an Attention, a GroupQueryAttention or a MatMulNBits node on torch tensors."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from ... import quant
from ...attention import group_query_attention
from ...attention.attributes import check_attributes
from ...errors import ArgumentError
from . import standard_attention
from .models import CONTRIB, Model, all_nodes, as_ir, constant, is_standard_attention, label

_INPUTS = {
    "GroupQueryAttention": (
        "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos_cache",
        "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale", "q_norm_weight",
        "k_norm_weight", "query_seqlens",
    ),
    "MatMulNBits": ("A", "B", "scales", "zero_points", "g_idx", "bias"),
}  # fmt: skip
_Run = Callable[[Mapping[str, Any]], Sequence[Tensor]]  # from the inputs, by their names in the op's schema


class NodeFunction:
    """Takes the values that `inputs` names, in that order or by name, and gives those that `outputs` names: one tensor,
    or a tuple."""

    def __init__(self, node: ir.Node, sources: Mapping[str, str], run: _Run) -> None:
        self.inputs = tuple(dict.fromkeys(sources.values()))
        self.outputs = tuple(value.name for value in node.outputs if value.name)
        self._label, self._sources, self._run = label(node), sources, run
        self._wanted = [at for at, value in enumerate(node.outputs) if value.name]

    def __call__(self, /, *values: Any, **named: Any) -> Any:
        given = dict(zip(self.inputs, values)) | named
        if len(values) + len(named) != len(self.inputs) or given.keys() != set(self.inputs):
            came = ", ".join([f"{len(values)} by position", *named])
            raise ArgumentError(f"{self._label} takes {', '.join(self.inputs)}, and got {came}")
        results = self._run({role: given[name] for role, name in self._sources.items()})
        return results[self._wanted[0]] if len(self._wanted) == 1 else tuple(results[at] for at in self._wanted)


def node_function(
    node: onnx.NodeProto | ir.Node | str,
    model: Model,
    *,
    device: torch.device | str = "cpu",
    share_buffer: bool = False,
    data_folder: str | os.PathLike[str] | None = None,
) -> NodeFunction:
    """A node of the model, or its name, as a function. Its constant inputs go to the device now.

    `share_buffer` is as for `group_query_attention`. `data_folder` holds the external data that a proto has not loaded.
    """
    editable = as_ir(model, "node_function")
    if data_folder is not None:
        ir.external_data.set_base_dir(editable.graph, data_folder)
    found = _find(node, editable)
    is_standard = is_standard_attention(found)
    if not is_standard and (found.domain != CONTRIB or found.op_type not in _INPUTS):
        kind = f"{found.domain}'s Attention" if found.op_type == "Attention" else f"a {found.op_type}"
        raise ArgumentError(
            f"{label(found)} is {kind}, and opweave runs {CONTRIB}'s {' and '.join(_INPUTS)}, and ONNX's own Attention"
        )
    if len(found.inputs) > len(roles := standard_attention.INPUTS if is_standard else _INPUTS[found.op_type]):
        raise ArgumentError(f"{label(found)} has {len(found.inputs)} inputs, and opweave knows {len(roles)}")
    constants, sources = {}, {}
    for role, value in zip(roles, found.inputs):
        if value and (tensor := constant(value)) is not None:
            constants[role] = _as_torch(value, tensor).to("cpu" if role == "total_sequence_length" else device)
        elif value:
            sources[role] = str(value.name)
    attributes = {name: attribute.value for name, attribute in found.attributes.items()}
    try:
        if found.op_type == "MatMulNBits":
            return NodeFunction(found, sources, _product(constants, sources, attributes))
        if any(value.name for value in found.outputs[3:]):
            scores = "qk_matmul_output" if is_standard else "output_qk"
            raise ArgumentError(f"it gives {scores}, and opweave does not implement it")
        if is_standard:
            run = standard_attention.StandardAttention.of(attributes, [*constants, *sources])
            return NodeFunction(found, sources, lambda inputs: run({**constants, **inputs}))
        return NodeFunction(found, sources, _attention(constants, sources, attributes, share_buffer))
    except ArgumentError as error:
        raise ArgumentError(f"{label(found)}: {error}") from None


def _find(node: onnx.NodeProto | ir.Node | str, model: ir.Model) -> ir.Node:
    if isinstance(node, str):
        name, found = repr(node), [one for one in all_nodes(model) if one.name == node]
    elif isinstance(node, onnx.NodeProto | ir.Node):
        outputs = list(node.output) if isinstance(node, onnx.NodeProto) else [value.name for value in node.outputs]
        found = [one for one in all_nodes(model) if [value.name for value in one.outputs] == outputs]
        name, found = f"that gives {outputs}", [one for one in found if one is node] or found
    else:
        raise ArgumentError(f"node_function: node is a {type(node).__name__}, expected a node or its name")
    if len(found) != 1:
        raise ArgumentError(f"node_function: the model has {len(found)} nodes {name}, expected one")
    return found[0]


def _as_torch(value: ir.Value, tensor: ir.TensorProtocol) -> Tensor:
    try:
        data = bytearray(tensor.tobytes())
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read {value.name}; give the external data's data_folder: {error}") from None
    dtype = to_torch_dtype(tensor.dtype)
    return (torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(tensor.shape.numpy())


def _attention(
    constants: Mapping[str, Tensor], sources: Mapping[str, str], attributes: Mapping[str, Any], share_buffer: bool
) -> _Run:
    roles = _INPUTS["GroupQueryAttention"]
    later = {role: constants.get(role, sources.get(role)) for role in roles[roles.index("k_scale") :]}
    check_attributes(**{"num_heads": None, "kv_num_heads": None, **attributes, **later})
    fixed: dict[str, Any] = {**dict.fromkeys(roles), **constants}
    return lambda inputs: group_query_attention(**fixed | dict(inputs), **attributes, share_buffer=share_buffer)


def _product(constants: Mapping[str, Tensor], sources: Mapping[str, str], attributes: Mapping[str, Any]) -> _Run:
    of_weight = _INPUTS["MatMulNBits"][1:-1]
    for role in sources.keys() & of_weight:
        raise ArgumentError(f"{role} is not a constant, and a weight is packed once")
    parameters = inspect.signature(quant.QuantWeight.from_matmul_nbits).parameters
    for name in attributes.keys() - {name for name, one in parameters.items() if one.kind is one.KEYWORD_ONLY}:
        raise ArgumentError(f"MatMulNBits has no attribute {name} that opweave knows")
    tensors: list[Any] = [constants.get(role) for role in of_weight]
    options: dict[str, Any] = {"K": None, "N": None, "block_size": None, **attributes}
    weight = quant.QuantWeight.from_matmul_nbits(*tensors, **options)
    x, bias = constants.get("A"), constants.get("bias")
    return lambda inputs: [quant.linear(inputs.get("A", x), weight, inputs.get("bias", bias))]
