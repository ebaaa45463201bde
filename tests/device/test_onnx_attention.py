"""ONNX's own Attention node, on onnx's node tests."""

import functools
import logging

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as node_cases

from opweave import ArgumentError
from opweave.integrations.onnx import fuse_qkv_gqa, node_function

QUICK = "test_attention_3d_gqa_causal", "test_attention_4d_with_past_and_present"


@functools.cache
def cases():
    """Importing the module registers them. `collect_testcases` would import those of every other op too."""
    import onnx.backend.test.case.node.attention  # noqa: F401

    return [case for case in node_cases._NodeTestCases if case.model.graph.node[0].op_type == "Attention"]


def as_torch(array, device):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32), device=device).bfloat16()
    return torch.tensor(array, device=device)


def assert_passes(case, device):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (node,), ((inputs, outputs),) = model.graph.node, case.data_sets
    if len(node.output) > 3:
        with pytest.raises(ArgumentError, match="it gives qk_matmul_output"):
            node_function(node, model, device=device)
        del node.output[3:], model.graph.output[-1]
    if any(one.name == "softmax_precision" and one.i == onnx.TensorProto.DOUBLE for one in node.attribute):
        with pytest.raises(ArgumentError, match="softmax_precision is DOUBLE"):
            node_function(node, model, device=device)
        return
    got = node_function(node, model, device=device)(*(as_torch(array, device) for array in inputs))
    for one, expected in zip(got if isinstance(got, tuple) else [got], outputs):
        # The reference rounds each step of a 16-bit softmax.
        tolerance = case.rtol if one.dtype == torch.float32 else 4 * torch.finfo(one.dtype).eps
        torch.testing.assert_close(
            one.cpu(), as_torch(expected, "cpu"), rtol=tolerance, atol=1e-6, msg=lambda text: f"{case.name}: {text}"
        )


def test_two_of_onnxs_cases(device):
    chosen = [case for case in cases() if case.name in QUICK]
    assert len(chosen) == len(QUICK)
    for case in chosen:
        assert_passes(case, device)


@pytest.mark.slow
def test_all_of_onnxs_cases(cpu):
    assert len(cases()) > 60
    for case in cases():
        assert_passes(case, cpu)


class Attends(torch.nn.Module):
    def forward(self, qkv):
        query, key, value = qkv.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


@pytest.mark.slow
def test_what_torch_exports(cpu, caplog):
    qkv = torch.randn(1, 5, 48)
    model = torch.onnx.export(Attends().eval(), (qkv,), dynamo=True, opset_version=23, verbose=False).model
    with caplog.at_level(logging.WARNING, "opweave"):
        assert fuse_qkv_gqa(model) == 0
    assert "ONNX's own Attention" in caplog.text and "no packed input" in caplog.text
    (node,) = (node for node in model.graph if node.op_type == "Attention")
    got = node_function(node, model)(*qkv.unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4))
    torch.testing.assert_close(got, Attends()(qkv))


def test_wrong_nodes_and_inputs_are_named():
    def function(*inputs, **attributes):
        node = onnx.helper.make_node("Attention", inputs, ["Y"], "attend", **attributes)
        values = [onnx.helper.make_empty_tensor_value_info(name) for name in (*filter(None, inputs), "Y")]
        return node_function(
            "attend", onnx.helper.make_model(onnx.helper.make_graph([node], "", values[:-1], values[-1:]))
        )

    x = torch.zeros(1, 2, 3, 8)
    with pytest.raises(ArgumentError, match="attend: Attention has no attribute sinks"):
        function(*"QKV", sinks=1)
    with pytest.raises(ArgumentError, match="past_key and past_value go together"):
        function(*"QKV", "", "past")
    with pytest.raises(ArgumentError, match=r"Q has shape \[2, 3, 8\], and q_num_heads is None"):
        function(*"QKV")(x[0], x[0], x[0])
    with pytest.raises(ArgumentError, match="at most 3 keys"):
        function(*"QKVM")(x, x, x, torch.zeros(3, 4))
