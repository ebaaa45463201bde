"""fuse_qkv_gqa and `opweave onnx fuse`, judged by onnxruntime's results before and after."""

import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from onnx.helper import make_node
from onnxscript import rewriter
from typer.testing import CliRunner

import decoder
from attending import OUTPUTS, feeds, in_onnxruntime, make_call, model_of, node_of
from opweave import ArgumentError
from opweave.cli import app
from opweave.integrations.onnx import fuse_file, fuse_qkv_gqa, fuse_qkv_gqa_rules, near_matches

END = 2**63 - 1
RANGES = ((0, 64), (64, 96), (96, 128))
PIECES = ("q", "k", "v")


def integers(name, *values):
    return onnx.numpy_helper.from_array(np.array(values, np.int64), name)


def slices(ranges=RANGES, axes=(2,), steps=None, sources=("query",) * 3):
    """Only the last of the axes is cut."""
    nodes, constants = [], []
    for piece, source, (start, end) in zip(PIECES, sources, ranges):
        whole = len(axes) - 1
        operands = {"starts": [0] * whole + [start], "ends": [END] * whole + [end], "axes": axes, "steps": steps}
        own = [integers(f"{piece}_{name}", *values) for name, values in operands.items() if values]
        nodes.append(make_node("Slice", [source, *(tensor.name for tensor in own)], [piece], f"cut_{piece}"))
        constants += own
    return nodes, constants


def split(pieces=PIECES, sizes=(64, 32, 32), axis=-1):
    sizes = make_node("Constant", [], ["sizes"], value_ints=sizes)
    return [sizes, make_node("Split", ["query", "sizes"], pieces, "cut", axis=axis)], []


def sliced(cuts=None, outputs=OUTPUTS, has_shapes=True, **options):
    call, (nodes, constants) = make_call([6, 4], 6, **options), cuts or slices()
    arrays = feeds(call)
    model = model_of([*nodes, node_of(call, query="q", key="k", value="v")], arrays, outputs, constants)
    if not has_shapes:
        model.graph.input[0].type.tensor_type.ClearField("shape")
    return model, arrays


def kinds(model):
    return [node.op_type for node in model.graph.node]


def assert_fuses(model, arrays):
    before, old = in_onnxruntime(model, arrays), onnx.NodeProto()
    old.CopyFrom(next(node for node in model.graph.node if node.name == "gqa"))
    assert (near_matches(model), fuse_qkv_gqa(model), fuse_qkv_gqa(model)) == ([], 1, 0)
    new = next(node for node in model.graph.node if node.name == "gqa")
    assert (new.input[1:], new.output, new.attribute) == (["", "", *old.input[3:]], old.output, old.attribute)
    torch.testing.assert_close(in_onnxruntime(model, arrays), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {}, {"local_window_size": 2}, {"scale": 1.0}, {"softcap": 0.5}, {"smooth_softmax": 1}, {"causal": 0},
        {"pairs": 8, "rotary_interleaved": 1}, {"pairs": 8, "has_positions": True, "bias": (1, 4), "has_sink": True},
    ],
    ids=str,
)  # fmt: skip
def test_attributes_and_trailing_inputs_are_kept(options):
    model, arrays = sliced(**options)
    assert_fuses(model, arrays)
    assert (kinds(model), len(model.graph.initializer)) == (["GroupQueryAttention"], 0)


@pytest.mark.parametrize(
    ("cuts", "options"),
    [
        (slices(axes=(-1,), steps=(1,)), {}),
        (slices(axes=(0, 1, 2)), {}),
        (slices(((0, -64), (-64, -32), (-32, END))), {}),
        (slices(((0, 64), (64, 96), (96, END))), {"has_shapes": False}),
        (split(), {"has_shapes": False}),
        (([make_node("Split", ["query"], PIECES, axis=2, num_outputs=3)], []), {"heads": 2, "has_shapes": False}),
    ],
)
def test_other_ways_to_cut(cuts, options):
    model, arrays = sliced(cuts, **options)
    assert_fuses(model, arrays)
    assert kinds(model) == ["GroupQueryAttention"]


def test_a_projection_tells_the_width_that_the_model_does_not():
    nodes, constants = slices(sources=["biased"] * 3)
    weights = [
        onnx.numpy_helper.from_array(np.float32(array), name) for name, array in (("w", np.eye(128)), ("b", [1]))
    ]
    projection = [make_node("MatMul", ["query", "w"], ["product"]), make_node("Add", ["product", "b"], ["biased"])]
    assert_fuses(*sliced(([*projection, *nodes], [*weights, *constants]), has_shapes=False))


def test_a_slice_that_others_use_is_kept():
    model, arrays = sliced(outputs=(*OUTPUTS, "k"))
    assert_fuses(model, arrays)
    assert kinds(model) == ["Slice", "GroupQueryAttention"]


def test_a_node_with_output_qk():
    model, arrays = sliced(outputs=(*OUTPUTS, "qk"), qk_output=1)
    model.graph.node[-1].output.append("qk")
    assert_fuses(model, arrays)


def test_in_a_branch():
    inner, arrays = sliced(outputs=OUTPUTS[:1])
    branch = onnx.helper.make_graph(inner.graph.node, "branch", [], inner.graph.output)
    arrays["flag"] = np.array(True)
    node = make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)
    model = model_of([node], arrays, ["y"], inner.graph.initializer)
    before = in_onnxruntime(model, arrays)
    assert fuse_qkv_gqa(model) == 2
    torch.testing.assert_close(in_onnxruntime(model, arrays), before, rtol=0, atol=0)


def test_an_ir_model_and_the_rule_set():
    model = onnx_ir.from_proto(sliced()[0])
    assert (fuse_qkv_gqa(model), len(model.graph)) == (1, 1)
    assert kinds(rewriter.rewrite(sliced()[0], fuse_qkv_gqa_rules)) == ["GroupQueryAttention"]
    with pytest.raises(ArgumentError, match="model is a str"):
        fuse_qkv_gqa("model.onnx")


def with_node(cuts, node):
    return [node, *cuts[0]], cuts[1]


def overridable(model):
    model.graph.input.append(onnx.helper.make_tensor_value_info("k_ends", onnx.TensorProto.INT64, [1]))
    return model


def widened(model):
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 136
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: sliced(slices(((0, 64), (96, 128), (64, 96))))[0], "query 0:64, key 96:128, value 64:96, not 4, 2"),
        (lambda: sliced(split(("q", "v", "k")))[0], "key 96:128"),
        (lambda: sliced(split((*PIECES, "gate"), (64, 32, 32, 8)), has_shapes=False)[0], "query is 136 wide"),
        (lambda: sliced(slices(axes=(1,)))[0], "cut_k cuts axis 1, not the last"),
        (lambda: sliced(split(axis=0))[0], "cut cuts axis 0"),
        (lambda: sliced(slices(steps=(2,)))[0], r"cut_q has the steps \[2\]"),
        (lambda: sliced(has_shapes=False)[0], "does not give the width of query"),
        (lambda: widened(sliced()[0]), "query is 136 wide, and the value ends at 128"),
        (lambda: overridable(sliced()[0]), "the ends of cut_k are not constant"),
        (
            lambda: sliced(with_node(slices(sources=("query", "x", "x")), make_node("Neg", ["query"], ["x"])))[0],
            "cut from different tensors: query, x",
        ),
        (
            lambda: sliced(with_node(slices(RANGES[:2]), make_node("Neg", ["query"], ["v"])))[0],
            "its value does not come straight from a Slice",
        ),
    ],
)
def test_a_near_match_is_left_with_its_reason(make, reason, caplog):
    model = make()
    before = model.SerializeToString()
    assert (fuse_qkv_gqa(model), model.SerializeToString()) == (0, before)
    ((node, found),) = near_matches(model)
    assert (node, caplog.messages) == ("gqa", [f"gqa was not fused: {found}"])
    assert re.search(reason, found)


@pytest.fixture
def saved(tmp_path):
    """With the rotary tables as external data."""
    model, arrays = sliced(pairs=8)
    tables = [onnx.numpy_helper.from_array(arrays.pop(name), name) for name in ("cos_cache", "sin_cache")]
    model = model_of(model.graph.node, arrays, OUTPUTS, [*model.graph.initializer, *tables])
    (tmp_path / "in").mkdir()
    onnx.save(model, path := tmp_path / "in/model.onnx", save_as_external_data=True, location="w", size_threshold=256)
    return path, arrays, in_onnxruntime(path, arrays)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_command_with_external_data(saved, tmp_path):
    source, arrays, expected = saved
    for _ in range(2):
        result = CliRunner().invoke(app, ["onnx", "fuse", str(source), str(target := tmp_path / "größe.onnx")])
        assert result.stdout == f"fused 1 GroupQueryAttention node, and wrote {target}\n"
    shutil.rmtree(source.parent)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["größe.onnx", "größe.onnx.1.data", "größe.onnx.data"]
    torch.testing.assert_close(in_onnxruntime(target, arrays), expected, rtol=0, atol=0)


def test_in_place_the_data_stay(saved):
    source, arrays, expected = saved
    before = contents(source.parent)
    assert fuse_file(source, source) == 1
    assert [path for path, data in contents(source.parent).items() if data != before.get(path)] == [source]
    torch.testing.assert_close(in_onnxruntime(source, arrays), expected, rtol=0, atol=0)


def test_a_proto_whose_data_are_not_loaded(saved):
    source, arrays, expected = saved
    model = onnx.load(source, load_external_data=False)
    assert fuse_qkv_gqa(model) == 1
    onnx.save(model, source)
    torch.testing.assert_close(in_onnxruntime(source, arrays), expected, rtol=0, atol=0)


def fill_the_disk(source, monkeypatch):
    def save(_, path, **__):
        Path(path).write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(onnx, "save", save)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda source, _: source.unlink(), "cannot read .*model.onnx: No such file"),
        (lambda source, _: source.write_bytes(source.read_bytes()[:200]), "not an ONNX model, or is cut short"),
        (lambda source, _: source.write_bytes(b""), "not an ONNX model"),
        (lambda source, _: source.with_name("w").unlink(), "cannot write .*in/w"),
        (lambda source, _: source.with_name("w").write_bytes(b"short"), "cannot write"),
        (fill_the_disk, "no space left"),
    ],
)
def test_a_failure_changes_no_file(saved, tmp_path, monkeypatch, damage, message):
    (target := tmp_path / "out.onnx").write_bytes(b"older")
    damage(saved[0], monkeypatch)
    before = contents(tmp_path)
    with pytest.raises(ArgumentError, match=message):
        fuse_file(saved[0], target)
    assert contents(tmp_path) == before


def test_an_exported_llama_gives_the_same_logits(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_attention_heads": 6, "num_key_value_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.1, **sizes)).eval()
    tokens = torch.randint(50, (2, 9))
    arrays = decoder.export(llama, tokens, tmp_path / "sliced.onnx")
    assert fuse_file(tmp_path / "sliced.onnx", tmp_path / "packed.onnx") == 2
    assert "Slice" not in kinds(onnx.load(tmp_path / "packed.onnx"))
    before, after = itertools.chain(
        *(in_onnxruntime(tmp_path / name, arrays) for name in ("sliced.onnx", "packed.onnx"))
    )
    assert torch.equal(before, after)
    torch.testing.assert_close(after, llama(tokens).logits, rtol=1e-4, atol=1e-4)
