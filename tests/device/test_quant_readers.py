"""Other projects' layouts: beside their makers' own code where it installs, and beside known words otherwise."""

import pytest
import torch

import quantized
from helpers import assert_exact
from opweave import ArgumentError, quant
from opweave.quant import QuantWarning, QuantWeight


def words(value, *shape):
    return torch.full(shape, value).int()


def test_known_words(cpu):
    counting, one = torch.arange(8.0), torch.ones(1, 8)
    w = QuantWeight.from_gptq(words(0x76543210, 1, 8), words(0, 1, 1), one, version=2)
    assert_exact(w.dequantize(), counting.expand(8, 8))
    w = QuantWeight.from_awq(words(0x75316420, 8, 1), words(0, 1, 1), one)
    assert_exact(w.dequantize(), counting.expand(8, 8).T)
    w = QuantWeight.from_compressed_tensors(words(0x76543210, 8, 1), one.T, weight_shape=[8, 8])
    assert_exact(w.dequantize(), counting.expand(8, 8) - 8)
    w = QuantWeight.from_mxfp4(torch.tensor([[[0x10, 0x32, 0x54, 0x76] * 4]]).byte(), torch.tensor([[127]]).byte())
    assert w.dequantize()[0, :8].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def test_gptq_zero_points(device):
    tensors, x = (words(0x88888888, 4, 8), words(0x88888888, 1, 1), torch.ones(1, 8)), torch.ones(1, 32, device=device)
    assert quant.linear(x, QuantWeight.from_gptq(*tensors, version=2).to(device)).tolist() == [[0] * 8]
    with pytest.warns(QuantWarning, match="all 8, as in a symmetric file of version 2"):
        assert quant.linear(x, QuantWeight.from_gptq(*tensors).to(device)).tolist() == [[-32] * 8]
    with pytest.warns(QuantWarning, match="holds 15"):
        w = QuantWeight.from_gptq(tensors[0], words(0x7777777F, 1, 1), tensors[2])
    assert quant.linear(x, w.to(device)).tolist() == [[8 * 32] + [0] * 7]


@pytest.mark.parametrize(("bits", "version", "act_order"), [(4, 1, True), (2, 1, False), (8, 2, True)])
def test_gptq(cpu, bits, version, act_order):
    tensors, dense = quantized.gptq(208, 48, bits, 64, version, act_order)
    w = QuantWeight.from_gptq(**tensors, bits=bits, version=version)
    assert w.nbytes <= sum(tensor.nbytes for tensor in tensors.values())
    for tensor in tensors.values():
        tensor.zero_()
    assert_exact(w.dequantize(), dense)


def test_awq(cpu):
    tensors, dense = quantized.awq()
    assert_exact(QuantWeight.from_awq(**tensors).dequantize(), dense)


@pytest.mark.parametrize(
    ("bits", "depth", "block", "zeros"),
    [(4, 40, 16, "packed"), (4, 1024, 256, None), (2, 96, 32, "packed"), (8, 40, 16, "packed"), (4, 40, 16, "float")],
)
def test_matmul_nbits_beside_onnxruntime(device, bits, depth, block, zeros):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    groups, attributes = -(-depth // block), {"K": depth, "N": 3, "bits": bits, "block_size": block}
    inputs = {"b": torch.randint(256, (3, groups, block * bits // 8)).byte(), "scales": torch.rand(3 * groups)}
    if zeros:
        inputs["zero_points"] = (
            torch.rand(3, groups) * 15 if zeros == "float" else torch.randint(256, (3, -(-groups * bits // 8))).byte()
        )
    node = helper.make_node("MatMulNBits", ["x", *inputs], ["y"], domain="com.microsoft", **attributes)
    x_info, y_info = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    graph = helper.make_graph(
        [node], "", x_info, y_info, [numpy_helper.from_array(value.numpy(), name) for name, value in inputs.items()]
    )
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
    session, w = (
        onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]),
        QuantWeight.from_matmul_nbits(**inputs, **attributes),
    )
    for x in (torch.randn(1, depth), torch.randn(2, depth)):
        expected = torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
        assert (quant.linear(x.to(device), w.to(device)).cpu() - expected).norm() < 1e-5 * expected.norm()


def test_a_large_block(device):
    b = torch.full((3, 2, 256), 0x99, dtype=torch.uint8)
    w = QuantWeight.from_matmul_nbits(b, torch.ones(3, 2), K=1024, N=3, block_size=512).to(device)
    assert quant.linear(torch.ones(1, 1024, device=device), w).tolist() == [[1024] * 3]


def changed(tensors, **changes):
    return tensors | {name: change(tensors[name]) if callable(change) else change for name, change in changes.items()}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gptq", {"bits": 3}, "bits is 3, and opweave reads 2 or 4 or 8"),
        ("gptq", {"version": "gptq"}, "version is 'gptq'"),
        ("gptq", {"qzeros": lambda t: t[1:]}, r"qzeros has shape \[3, 12\], expected \[4, 12\]"),
        ("gptq", {"qweight": lambda t: t.long()}, "qweight has dtype torch.int64"),
        ("gptq", {"scales": lambda t: t.numpy()}, "scales is a ndarray"),
        ("gptq", {"g_idx": lambda t: t.clamp(max=2)}, "g_idx does not put K = 256 into the scales' 4 groups"),
        ("gptq", {"g_idx": None, "group_size": 128}, "group_size is 128, so K = 256 needs 2 scales, not 4"),
        ("awq", {"qweight": lambda t: t[:200]}, "K = 200 in 4 groups does not tell their size; give group_size"),
        ("awq", {"qweight": lambda t: t.T}, r"scales has shape \[4, 96\], expected \[G, 2048\]"),
        ("fp8", {}, "give block_size"),
        ("fp8", {"block_size": (128, 128)}, r"scale has shape \[2, 2\], expected \[1, 2\]"),
        ("fp8", {"weight": lambda t: t.to(torch.float8_e4m3fnuz)}, "weight has dtype torch.float8_e4m3fnuz"),
        ("mxfp4", {"blocks": lambda t: t[0]}, r"blocks has shape \[8, 16\], expected \[N, K / 32, 16\]"),
    ],
)
def test_bad_tensors_are_named(kind, changes, message):
    with pytest.raises(ArgumentError, match=f"from_{kind}: .*{message}"):
        getattr(QuantWeight, f"from_{kind}")(**changed(getattr(quantized, kind)()[0], **changes))
