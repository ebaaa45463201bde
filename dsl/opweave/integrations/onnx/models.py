"""Reads models and their constants."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from ...errors import ArgumentError

Model = onnx.ModelProto | ir.Model
CONTRIB = "com.microsoft"


def as_ir(model: Model, caller: str) -> ir.Model:
    """A proto's weights are shared, not copied."""
    if not isinstance(model, Model):
        raise ArgumentError(f"{caller}: model is a {type(model).__name__}, expected onnx.ModelProto or onnx_ir.Model")
    return model if isinstance(model, ir.Model) else ir.serde.deserialize_model(model)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """With those of subgraphs and functions."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield from ir.traversal.RecursiveGraphIterator(graph)


def is_standard_attention(node: ir.Node) -> bool:
    return node.op_type == "Attention" and node.domain in ("", "ai.onnx")


def label(node: ir.Node) -> str:
    return node.name or f"the {node.op_type} that gives {node.outputs[0].name}"


def input_at(node: ir.Node, at: int) -> ir.Value | None:
    return node.inputs[at] if at < len(node.inputs) else None


def constant(value: ir.Value) -> ir.TensorProtocol | None:
    """An initializer that is also an input is only a default."""
    return None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
