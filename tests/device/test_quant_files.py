"""Checkpoint folders, and opweave's own files."""

import copy
import itertools
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantized
from helpers import ROOT, assert_exact
from opweave import ArgumentError, quant
from opweave.quant import QuantWeight
from opweave.quant.given import Given
from opweave.quant.methods import _compressed_group
from opweave.runtime import files

LAYER = "model.layers.1.mlp.down_proj"
FIXTURES = ROOT / "tests/fixtures/quant_v1"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True}


def checkpoint(folder, config, tensors, joint="."):
    """In two shards, beside a layer whose name starts the same."""
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}), "utf-8-sig")
    named = {f"{LAYER}{joint}{name}": tensor.contiguous() for name, tensor in tensors.items()}
    first = dict([named.popitem()])
    save_file(first, folder / "model-1.safetensors")
    save_file(
        named | {f"{LAYER}_2.weight": torch.ones(2), f"{LAYER}.bias": torch.ones(96)}, folder / "model-2.safetensors"
    )
    return folder


def test_gptq_with_an_index_and_a_layers_own_bits(cpu, tmp_path):
    tensors, dense = quantized.gptq(bits=8, act_order=True)
    checkpoint(tmp_path, GPTQ | {"checkpoint_format": "gptq_v2", "dynamic": {r"+:.*\.1\..*down": {"bits": 8}}}, tensors)
    places = {key: path.name for path in tmp_path.glob("*.safetensors") for key in load_file(path)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / "other.safetensors").write_text("never opened")
    assert_exact(QuantWeight.from_checkpoint(tmp_path, LAYER).dequantize(), dense)


def test_awq_with_its_older_config(cpu, tmp_path):
    tensors, dense = quantized.awq()
    (checkpoint(tmp_path, None, tensors) / "quant_config.json").write_text(
        '{"w_bit": 4, "q_group_size": 64, "version": "GEMM"}'
    )
    assert_exact(QuantWeight.from_checkpoint(str(tmp_path), LAYER).dequantize(), dense)


def test_block_fp8_takes_its_block_from_the_config(cpu, tmp_path):
    tensors, dense = quantized.fp8(200, 96, (64, 128))
    config = {"quant_method": "fp8", "weight_block_size": [64, 128]}
    checkpoint(tmp_path, config, {"weight": tensors["weight"], "weight_scale_inv": tensors["scale"]})
    assert_exact(QuantWeight.from_checkpoint(tmp_path, LAYER).dequantize(), dense)


@pytest.mark.parametrize(
    ("scale", "input_scale"),
    [("weight_scale_inv", "activation_scale"), ("scale", "input_scale"), ("qscale_weight", "qscale_act")],
)
def test_fp8_under_its_makers_names(cpu, tmp_path, scale, input_scale):
    tensors, dense = quantized.fp8(200, 96, (128, 128))
    named = {"weight": tensors["weight"], scale: tensors["scale"], input_scale: torch.tensor(0.25)}
    w = QuantWeight.from_checkpoint(checkpoint(tmp_path, {"quant_method": "fp8"}, named), LAYER)
    assert_exact(w.dequantize(), dense)
    assert w._stored.tensors["input_scale"].tolist() == [0.25]
    checkpoint(tmp_path, {"quant_method": "fp8"}, named | {"weight_scale": 2 * tensors["scale"]})
    with pytest.raises(ArgumentError, match="names for one tensor"):
        QuantWeight.from_checkpoint(tmp_path, LAYER)


@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize("kind", ["fp8", "mxfp8", "fp4"])
def test_scales_that_are_exponents(cpu, tmp_path, kind, scale_dtype):
    powers = torch.randint(124, 130, (1, 1) if kind == "fp8" else (96, 4), dtype=torch.uint8)
    scales = (powers - 127.0).exp2().expand(96, 4).repeat_interleave(32, 1)
    if kind == "fp4":
        codes = torch.randint(16, (96, 128), dtype=torch.uint8)
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8] * torch.where(codes < 8, 1, -1)
        weight = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
    else:
        values = (weight := (20 * torch.randn(96, 128)).to(torch.float8_e4m3fn)).float()
    method, block = ("mxfp8", [1, 32]) if kind == "mxfp8" else ("fp8", [128, 128])
    config = {"quant_method": method, "weight_block_size": block, "scale_fmt": "ue8m0"}
    checkpoint(tmp_path, config, {"weight": weight, "scale": powers.view(scale_dtype)})
    assert_exact(QuantWeight.from_checkpoint(tmp_path, LAYER).dequantize(), values * scales)


def test_one_expert_of_fp8(cpu, tmp_path):
    experts = [quantized.fp8(200, 96, (128, 128)) for _ in range(3)]
    ends = {"": "weight", "_scale_inv": "scale"}
    stacked = {end: torch.stack([tensors[name] for tensors, _ in experts]) for end, name in ends.items()}
    checkpoint(tmp_path, {"quant_method": "fp8"}, stacked | {"_activation_scale": torch.tensor([1.0, 2, 4])}, "")
    w = QuantWeight.from_checkpoint(tmp_path, LAYER, expert=1)
    assert_exact(w.dequantize(), experts[1][1])
    assert w._stored.tensors["input_scale"].tolist() == [2]
    with pytest.raises(ArgumentError, match="expert is 3, expected 0 to 2"):
        QuantWeight.from_checkpoint(tmp_path, LAYER, expert=3)


def test_one_expert_of_mxfp4(cpu, tmp_path):
    experts = [quantized.mxfp4() for _ in range(3)]
    stacked = {name: torch.stack([tensors[name] for tensors, _ in experts]) for name in ("blocks", "scales")}
    checkpoint(tmp_path, {"quant_method": "mxfp4"}, stacked, "_")
    assert_exact(QuantWeight.from_checkpoint(tmp_path, LAYER, expert=2).dequantize(), experts[2][1])
    with pytest.raises(ArgumentError, match="expert is 3, expected 0 to 2"):
        QuantWeight.from_checkpoint(tmp_path, LAYER, expert=3)


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 64}),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor", "symmetric": False}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [64, 128]}),
        ("mxfp8-quantized", {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}),
        (
            "mxfp4-pack-quantized",
            {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
        ),
    ],
    ids=str,
)
def test_compressed_tensors_beside_its_own_packer(cpu, tmp_path, layout, weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    scheme = QuantizationScheme(targets=["re:.*down_proj"], weights=QuantizationArgs(**weights), format=layout)
    other = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=3))
    groups = 256 // weights.get("group_size", 256)
    shape = {"tensor": (1,), "block": (2, 2)}.get(weights["strategy"], (100, groups))
    zeros = torch.randint(-3, 4, shape).to(torch.int8) * (not scheme.weights.symmetric)
    state = {
        "weight": 5 * torch.randn(100, 256),
        "weight_scale": quantized.powers(*shape, dtype=torch.float32),
        "weight_zero_point": zeros,
    }
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(state, scheme)
    config = QuantizationConfig(config_groups={"group_0": other, "group_1": scheme}, format="mixed-precision")
    w = QuantWeight.from_checkpoint(checkpoint(tmp_path, json.loads(config.model_dump_json()), tensors), LAYER)
    assert_exact(w.dequantize(), compressor.decompress(tensors, scheme)["weight"])
    assert w.nbytes <= 1.05 * sum(tensor.nbytes for tensor in tensors.values())


def test_overlapping_groups_beside_compressed_tensors_own_choice():
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    targets = ["Linear", "mlp.up", "re:mlp", "re:.*up$", r"re:.*\.up", "re:.*down"]
    for lists in itertools.product(itertools.combinations(targets, 2), [[one] for one in targets]):
        for order in (lists, lists[::-1]):
            groups = {
                str(bits): {"targets": list(own), "weights": {"num_bits": bits}} for bits, own in zip((4, 8), order)
            }
            model = torch.nn.ModuleDict({"mlp": torch.nn.ModuleDict({"up": torch.nn.Linear(8, 8)})})
            apply_quantization_config(model, QuantizationConfig(config_groups=groups))
            chosen = _compressed_group(Given("test"), {"config_groups": groups}, "mlp.up")
            assert chosen["weights"]["num_bits"] == model.mlp.up.quantization_scheme.weights.num_bits, order


def compressed(**changes):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}} | changes


@pytest.mark.parametrize(
    ("config", "extra", "message"),
    [
        ({"quant_method": "hqq"}, {}, "quant_method is 'hqq', and opweave reads 'gptq' or"),
        (None, {}, "config.json has no quantization_config"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"bits": 3}, {}, "bits is 3"),
        (GPTQ | {"group_size": 128}, {}, "group_size is 128"),
        (GPTQ, {"pre_quant_scale": torch.ones(4)}, "a tensor pre_quant_scale, which opweave does not read"),
        (GPTQ, {"qzeros": torch.ones(4, 11).int()}, r"down_proj in .*: qzeros has shape \[4, 11\]"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, {}, "version is 'gemv'"),
        (compressed(format="marlin-24"), {}, "format is 'marlin-24'"),
        (compressed(transform_config={"config_groups": {}}), {}, "transform_config"),
        (compressed(), {}, "weight is missing"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, config, extra, message):
    checkpoint(tmp_path, config, quantized.gptq(version=1)[0] | extra)
    with pytest.raises(ArgumentError, match=message):
        QuantWeight.from_checkpoint(tmp_path, LAYER)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "metadata", "pattern"])
def test_deep_nesting_is_named(tmp_path, name):
    deep, dynamic = "[" * 100_000 + "]" * 100_000, {"(" * 5000 + ")" * 5000: {}} if name == "pattern" else {}
    checkpoint(tmp_path, GPTQ | {"dynamic": dynamic}, quantized.gptq()[0])
    (tmp_path / name).write_text(deep)
    save_file({}, tmp_path / "w", {"opweave-quant-weight": deep})
    with pytest.raises(ArgumentError, match=r"nest|recursion"):
        QuantWeight.load(tmp_path / "w") if name == "metadata" else QuantWeight.from_checkpoint(tmp_path, LAYER)


def test_a_wrong_layer_or_a_damaged_shard_is_named(tmp_path):
    shard = checkpoint(tmp_path, GPTQ, quantized.gptq()[0]) / "model-2.safetensors"
    for layer, message in ((LAYER[6:], f"did you mean {LAYER}"), (f"{LAYER}_2", "it is not quantized")):
        with pytest.raises(ArgumentError, match=message):
            QuantWeight.from_checkpoint(tmp_path, layer)
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(ArgumentError, match=r"model-2\.safetensors is truncated"):
        QuantWeight.from_checkpoint(tmp_path, LAYER)
    with pytest.raises(ArgumentError, match=r"cannot read .*nowhere/config\.json"):
        QuantWeight.from_checkpoint(tmp_path / "nowhere", LAYER)


@pytest.mark.parametrize("name", ["int2", "int4", "int4-offsets", "int8", "fp8", "mxfp4"])
def test_a_file_of_version_1_opens_whole(device, name, tmp_path):
    w = QuantWeight.load(FIXTURES / f"{name}.safetensors", device)
    assert_exact(w.dequantize(), load_file(FIXTURES / "values.safetensors")[name])
    for copied in (copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert_exact(copied.dequantize(), w.dequantize())
        assert copied._addresses != w._addresses
    w.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (FIXTURES / f"{name}.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["nf4", "nvfp4", "nf4-stack", "nvfp4-stack"])
def test_a_file_of_four_bit_floats_opens_whole(device, name, tmp_path):
    folder = FIXTURES.with_name("quant_nf4_nvfp4")
    w = QuantWeight.load(folder / f"{name}.safetensors", device)
    assert_exact(w.dequantize(), load_file(folder / "values.safetensors")[name])
    w.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (folder / f"{name}.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (rb"\"version\": 1", rb"\"version\": 3", "version is 3, and opweave reads 1 or 2"),
        (b"int4", b"int5", "scheme is 'int5'"),
        (rb"\"depth\": 64", rb"\"depth\": 96", "codes has shape|order has shape|weight_scales has shape"),
        (b'"zeros"', b'"heros"', "a weight of int4 has no tensor heros"),
        (b"opweave-quant", b"another-thing", "QuantWeight.save did not write this"),
        (b'{"__meta', b"damaged!", "is truncated, damaged or not a safetensors file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, old, new, message):
    whole = (FIXTURES / "int4.safetensors").read_bytes()
    assert old in whole
    (tmp_path / "w").write_bytes(whole.replace(old, new))
    with pytest.raises(ArgumentError, match=f"/w.*({message})"):
        QuantWeight.load(tmp_path / "w")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "w").write_text("old")
    monkeypatch.setattr(files.os, "fsync", fail)
    with pytest.raises(ArgumentError, match=r"cannot write .*No space"):
        quant.QuantWeight.quantize(torch.ones(8, 32)).save(tmp_path / "w")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
