"""Rewrites a GroupQueryAttention on three cuts of one tensor into one on that tensor."""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import onnx_ir as ir
from onnxscript.rewriter import pattern

from .models import CONTRIB, Model, all_nodes, as_ir, input_at, is_standard_attention, label
from .packing import NotPacked, is_cut, packed_source

_ATTENTION = "GroupQueryAttention"
_TAKES_THREE = (
    "it has no packed input, as com.microsoft's GroupQueryAttention has. torch's exporter writes it from opset 23 on, "
    "and node_function runs it as it is"
)
_MOST_OUTPUTS = 4
_log = logging.getLogger("opweave")


class NearMatch(NamedTuple):
    node: str
    reason: str


def _rule(outputs: int) -> pattern.RewriteRule:
    """A pattern has a fixed number of outputs, so each number has a rule."""
    names = [f"output{at}" for at in range(outputs)]

    def attention(op: Any, query: Any) -> Any:
        return op.GroupQueryAttention(query, _domain=CONTRIB, _outputs=names, _allow_other_inputs=True)

    def is_packed(_: Any, output0: ir.Value, **__: Any) -> pattern.MatchResult:
        node, result = output0.producer(), pattern.MatchResult()
        assert node
        if len(node.outputs) != outputs:
            return result.fail(f"it has {len(node.outputs)} outputs", node)
        reason = _why_not(node)
        return result.fail(reason, node) if reason else result

    def packed(op: Any, output0: ir.Value, **_: Any) -> Any:
        node = output0.producer()
        assert node
        inputs = packed_source(node), None, None, *node.inputs[3:]
        results = op.GroupQueryAttention(*inputs, **node.attributes, _domain=CONTRIB, _outputs=outputs)
        fused = (results if outputs == 1 else results[0]).producer()
        fused.name, fused.doc_string = node.name, node.doc_string
        return results

    # The cuts stay until nothing uses them.
    return pattern.RewriteRule(attention, packed, is_packed, name="PackedQKVForGQA", remove_nodes=False)


def _why_not(node: ir.Node) -> str:
    try:
        packed_source(node)
    except NotPacked as reason:
        return str(reason)
    return ""


fuse_qkv_gqa_rules = pattern.RewriteRuleSet([_rule(outputs) for outputs in range(1, _MOST_OUTPUTS + 1)])


def near_matches(model: Model) -> list[NearMatch]:
    """The GroupQueryAttention nodes that have a cut input and that `fuse_qkv_gqa` leaves, with why."""
    return [
        NearMatch(label(node), reason)
        for node in all_nodes(as_ir(model, "near_matches"))
        if (node.domain, node.op_type) == (CONTRIB, _ATTENTION) and input_at(node, 1)
        if any(map(is_cut, node.inputs[:3])) and (reason := _why_not(node))
    ]


def fuse_qkv_gqa(model: Model) -> int:
    """Give each GroupQueryAttention the tensor that its query, key and value are cut from. Returns how many changed.

    The model changes in place, and loses the nodes that nothing uses. Each near match is logged as a warning.
    """
    editable = as_ir(model, "fuse_qkv_gqa")
    count = fuse_qkv_gqa_rules.apply_to_model(editable)
    for node, reason in near_matches(editable):
        _log.warning("%s was not fused: %s", node, reason)
    if standard := [node for node in all_nodes(editable) if is_standard_attention(node)]:
        others = f" and {len(standard) - 1} more" * (len(standard) > 1)
        _log.warning("ONNX's own Attention (%s%s) was not fused: %s", label(standard[0]), others, _TAKES_THREE)
    if count and not isinstance(model, ir.Model):
        model.CopyFrom(ir.serde.serialize_model(editable))
    return count
