"""Single nodes on our kernels, beside onnxruntime."""

import numpy as np
import onnx
import onnx_ir
import pytest
import torch

from attending import OUTPUTS, assert_agree, feeds, in_onnxruntime, make_call, model_of, node_of
from opweave import ArgumentError
from opweave.integrations.onnx import node_function


def with_constants(node, arrays, names, outputs):
    constants = [onnx.numpy_helper.from_array(arrays.pop(name), name) for name in names]
    return model_of([node], arrays, outputs, constants), arrays


def attention(**options):
    call = make_call([9, 30], 1, pairs=8, local_window_size=7, **options)
    return with_constants(node_of(call), feeds(call), ("cos_cache", "sin_cache"), OUTPUTS)


def product(constants=("B", "scales", "zeros", "bias"), **attributes):
    random = np.random.default_rng(0)
    arrays = {"A": random.normal(size=(2, 3, 96)), "scales": random.normal(size=(40, 3)), "bias": np.arange(40)}
    arrays = {name: np.float32(array) for name, array in arrays.items()}
    arrays |= {
        name: random.integers(256, size=size, dtype=np.uint8) for name, size in (("B", (40, 3, 16)), ("zeros", (40, 2)))
    }
    inputs, attributes = ["A", "B", "scales", "zeros", "", "bias"], {"K": 96, "N": 40, "block_size": 32} | attributes
    node = onnx.helper.make_node("MatMulNBits", inputs, ["Y"], "product", domain="com.microsoft", **attributes)
    return with_constants(node, arrays, constants, ["Y"])


def tensors(arrays, device):
    return {name: torch.tensor(array, device="cpu" if "total" in name else device) for name, array in arrays.items()}


def test_attention(device):
    model, arrays = attention()
    run, given = node_function(model.graph.node[0], model, device=device), tensors(arrays, device)
    assert (run.inputs, run.outputs) == (tuple(arrays), OUTPUTS)
    assert_agree(run(*given.values()), in_onnxruntime(model, arrays))
    shared = node_function("gqa", model, device=device, share_buffer=True)(**given)
    assert shared[1] is given["past_key"]
    assert_agree(shared[:1], in_onnxruntime(model, arrays))


def test_a_product_with_external_data(device, tmp_path):
    model, arrays = product()
    (expected,), x = in_onnxruntime(model, arrays), tensors(arrays, device)["A"]
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    loaded, bare = onnx_ir.load(path), onnx.load(path, load_external_data=False)
    for run in (
        node_function(loaded.graph[0], loaded, device=device),
        node_function("product", bare, device=device, data_folder=tmp_path),
    ):
        torch.testing.assert_close(run(x).cpu(), expected, rtol=1e-4, atol=1e-3)
    with pytest.raises(ArgumentError, match="cannot read B; give the external data's data_folder"):
        node_function("product", bare)


def norm_weights():
    model, _ = attention()
    model.graph.node[0].input.extend([""] * 5 + ["cos_cache", "sin_cache"])
    return model


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("other", lambda: attention()[0], "the model has 0 nodes 'other'"),
        ("gqa", lambda: attention(sliding_window_cache=1)[0], "gqa: .*sliding_window_cache is 1, and opweave does not"),
        ("gqa", norm_weights, "q_norm_weight is given, and opweave does not implement it"),
        ("product", lambda: product(("B", "zeros"))[0], "product: scales is not a constant"),
        ("product", lambda: product(column_wise=1)[0], "no attribute column_wise"),
        ("product", lambda: product(weight_prepacked=1)[0], "weight_prepacked is 1"),
        ("n", lambda: model_of([onnx.helper.make_node("Neg", ["A"], ["Y"], "n")], product()[1], ["Y"]), "n is a Neg"),
    ],
)
def test_what_is_not_run_is_named(name, make, message):
    with pytest.raises(ArgumentError, match=message):
        node_function(name, make())


def test_a_missing_input_is_named():
    with pytest.raises(ArgumentError, match=r"gqa takes query, past_key, .* and got 1 by position, q"):
        node_function("gqa", attention()[0])(torch.ones(1), q=1)
