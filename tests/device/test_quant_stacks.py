"""Stacks of experts from tensors, from other weights and from opweave's own files."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file

import quantized
from helpers import ROOT, assert_exact
from opweave import ArgumentError
from opweave.quant import QuantWeight

FIXTURES = ROOT / "tests/fixtures/quant_v2"


def three(maker, *sizes, **options):
    return quantized.stacked([maker(*sizes, **options) for _ in range(3)])


def test_each_reader_takes_a_leading_axis(cpu):
    readers = {"gptq": {"version": 2}, "awq": {}, "mxfp4": {}, "fp8": {"block_size": (64, 128)}}
    for kind, options in readers.items():
        tensors, dense = three(getattr(quantized, kind))
        w = getattr(QuantWeight, f"from_{kind}")(**tensors, **options)
        assert w.shape == (3, 96, 256)
        assert w.nbytes <= sum(tensor.nbytes for tensor in tensors.values())
        assert_exact(w.dequantize(), dense)


@pytest.mark.parametrize("shape", [[96, 256], torch.tensor([96, 256]), torch.tensor([[96, 256]] * 3)], ids=str)
def test_compressed_tensors_with_one_shape_or_each_experts(cpu, shape):
    codes, scales = torch.randint(16, (3, 96, 256)), quantized.powers(3, 96, 4)
    w = QuantWeight.from_compressed_tensors(quantized.packed(codes, 4, 2), scales, weight_shape=shape)
    assert_exact(w.dequantize(), (codes - 8) * scales.repeat_interleave(64, 2))


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1), (3, 96), (3, 96, 1)], ids=str)
def test_fp8_with_a_scale_for_each_expert_or_row(cpu, shape):
    weight, scale = three(quantized.fp8)[0]["weight"], quantized.powers(*shape, dtype=torch.float32)
    w = QuantWeight.from_fp8(weight, scale)
    assert_exact(w.dequantize(), weight.float() * scale.view(3, -1, 1))
    assert w._addresses[1:] == (weight.data_ptr(), scale.data_ptr())


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"scheme": "int2"}, marks=pytest.mark.slow),
        {"scheme": "int4", "group_size": 64, "symmetric": False},
        pytest.param({"scheme": "int8", "symmetric": False}, marks=pytest.mark.slow),
        {"scheme": "fp8", "block_size": (64, 128)},
        pytest.param({"scheme": "mxfp4"}, marks=pytest.mark.slow),
    ],
    ids=lambda options: options["scheme"],
)
def test_a_stack_is_rounded_as_its_matrices_are(device, options):
    dense = torch.randn(3, 96, 256, device=device).half()
    w = QuantWeight.quantize(dense, **options)
    for expert, matrix in enumerate(dense):
        own, alone = w._stored.matrix(expert).tensors, QuantWeight.quantize(matrix, **options)._stored.tensors
        assert own.keys() == alone.keys()
        assert all(torch.equal(*(one[name].contiguous().view(torch.uint8) for one in (own, alone))) for name in own)


@pytest.mark.parametrize("bits", [4, pytest.param(2, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)])
def test_halves_that_end_inside_a_word_of_zero_points(cpu, bits):
    """One half is symmetric, and so has none."""
    halves = [quantized.gptq(columns=columns, bits=bits) for columns in (43, 53, 43)]
    weights = [QuantWeight.from_gptq(**tensors, bits=bits, version=2) for tensors, _ in halves]
    codes = torch.randint(-2, 2, (53, 256), dtype=torch.int8)
    symmetric = QuantWeight.from_compressed_tensors(codes, torch.full((53, 4), 4.0).half(), bits=bits)
    wanted = torch.cat([*(dense for _, dense in halves), 4 * codes]).view(2, 96, 256)
    assert_exact(QuantWeight.stack([weights[:2], (weights[2], symmetric)]).dequantize(), wanted)


def test_what_cannot_be_stacked_is_named():
    int4, act_order, rows, fp8 = (
        quantized.known_weight(kind, "cpu")[0] for kind in ("int4", "int4 act-order", "int4 rows", "fp8 rows")
    )
    (tensors, _), dense = three(quantized.fp8), torch.ones(3, 8, 32)
    dense[2, 0, 0] = torch.nan
    calls = {
        "expert 1 is in act-order": lambda: QuantWeight.stack([int4, act_order]),
        "the scheme of expert 1 is fp8, and that of expert 0 is int4": lambda: QuantWeight.stack([int4, fp8]),
        "the group size of part 1 of expert 0 is 256": lambda: QuantWeight.stack([(int4, rows)]),
        "the N of expert 1 is 192": lambda: QuantWeight.stack([int4, (int4, int4)]),
        r"expert 0 has .*\[1, 96, 256\].*expected a QuantWeight": lambda: QuantWeight.stack(
            [QuantWeight.stack([int4])]
        ),
        "expected a list of one or more": lambda: QuantWeight.stack([]),
        "quantize, expert 2: dense holds NaN": lambda: QuantWeight.quantize(dense),
        "expected one or more experts": lambda: QuantWeight.quantize(dense[:0]),
        r"scales has shape \[96, 8\], expected a first axis of 3": lambda: QuantWeight.from_mxfp4(
            three(quantized.mxfp4)[0]["blocks"], quantized.mxfp4()[0]["scales"]
        ),
        "give block_size": lambda: QuantWeight.from_fp8(**tensors),
        r"expected \[3, 1, 2\]": lambda: QuantWeight.from_fp8(**tensors, block_size=(128, 128)),
        "a stack takes no input_scale": lambda: QuantWeight.from_fp8(tensors["weight"], dense[:, 1, 0], input_scale=1),
    }
    for message, call in calls.items():
        with pytest.raises(ArgumentError, match=message):
            call()


@pytest.mark.parametrize("name", ["int4", "fp8", "mxfp4"])
def test_a_file_of_version_2_opens_whole(device, name, tmp_path):
    w, values = QuantWeight.load(FIXTURES / f"{name}.safetensors", device), load_file(FIXTURES / "values.safetensors")
    for one in (w, copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert_exact(one.dequantize(), values[name])
    w.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (FIXTURES / f"{name}.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (rb"\"experts\": 2", rb"\"experts\": 3", "expected a first axis of 3"),
        (rb"\"experts\"", rb"\"exports\"", "experts is None"),
        (rb"\"depth\": 64", rb"\"depth\": 96", "has shape"),
        (b'"zeros"', b'"order"', "a stack has no tensor order"),
    ],
)
def test_a_bad_file_is_named(tmp_path, old, new, message):
    (tmp_path / "w").write_bytes((FIXTURES / "int4.safetensors").read_bytes().replace(old, new))
    with pytest.raises(ArgumentError, match=f"/w.*{message}"):
        QuantWeight.load(tmp_path / "w")
