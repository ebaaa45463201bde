"""Whole stacks of experts from checkpoint folders."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import quantized
from helpers import assert_exact
from opweave import ArgumentError
from opweave.quant import QuantWeight

EXPERTS = "model.layers.1.mlp.experts"
GATE_UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
E, H, INNER = 11, 256, 192
NAMES = "gate_proj", "up_proj", "down_proj"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "checkpoint_format": "gptq_v2"}


def write(folder, config, tensors, **model):
    """In two shards, beside a shared expert and another layer's."""
    (folder / "config.json").write_text(json.dumps({"quantization_config": config, **model}))
    others = {
        f"model.layers.{name}.weight": torch.ones(2) for name in ("1.mlp.shared_experts.w1", "11.mlp.experts.20.w1")
    }
    named = [(name, tensor.contiguous()) for name, tensor in (tensors | others).items()]
    for at in range(2):
        save_file(dict(named[at::2]), folder / f"model-{at}.safetensors")
    return folder


def by_expert(maker, names=NAMES, experts=E):
    """The tensors of a layer for each expert, and the values of gate_up and down."""
    tensors, values = {}, [[], [], []]
    for expert in range(experts):
        for name, shape, own in zip(names, ((H, INNER), (H, INNER), (INNER, H)), values):
            layer, dense = maker(*shape)
            tensors |= {f"{EXPERTS}.{expert}.{name}.{end}": tensor for end, tensor in layer.items()}
            own.append(dense)
    gate, up, down = map(torch.stack, values)
    return tensors, torch.cat([gate, up], 1), down


def fp8_in_blocks(depth, columns):
    tensors, dense = quantized.fp8(depth, columns, (128, 128))
    return {"weight": tensors["weight"], "weight_scale_inv": tensors["scale"]}, dense


def fp8_with_one_scale(depth, columns):
    tensors, dense = quantized.fp8(depth, columns, (columns, depth))
    return {"weight": tensors["weight"], "weight_scale": tensors["scale"][0, 0], "input_scale": torch.rand(())}, dense


def fp8_by_rows(depth, columns):
    tensors, dense = quantized.fp8(depth, columns, (1, depth))
    return {"weight": tensors["weight"], "weight_scale": tensors["scale"]}, dense


def pack_quantized(depth, columns):
    codes, scales = torch.randint(16, (columns, depth)), quantized.powers(columns, depth // 64)
    tensors = {"weight_packed": quantized.packed(codes, 4, 1), "weight_shape": torch.tensor([columns, depth])}
    return tensors | {"weight_scale": scales}, (codes - 8) * scales.repeat_interleave(64, 1)


def compressed(layout, **weights):
    group = {"targets": [r"re:.*experts\.\d+\."], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("maker", "config", "names"),
    [
        (fp8_in_blocks, FP8, NAMES),
        slow(fp8_with_one_scale, {"quant_method": "fp8", "activation_scheme": "static"}, ("w1", "w3", "w2")),
        slow(fp8_by_rows, compressed("float-quantized", type="float", strategy="channel"), NAMES),
        (quantized.gptq, GPTQ, ("w1", "w3", "w2")),
        slow(quantized.awq, {"quant_method": "awq", "bits": 4, "group_size": 64}, NAMES),
        slow(pack_quantized, compressed("pack-quantized", num_bits=4, group_size=64), NAMES),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_layer_for_each_expert(device, tmp_path, maker, config, names):
    """The gate ends inside a block of 128, and expert 10 sorts before expert 2."""
    tensors, gate_up, down = by_expert(maker, names)
    write(tmp_path, config, tensors, num_experts=E)
    assert_exact(QuantWeight.from_checkpoint(tmp_path, GATE_UP, device=device).dequantize(), gate_up)
    assert_exact(QuantWeight.from_checkpoint(tmp_path, DOWN, device=device).dequantize(), down)
    assert_exact(QuantWeight.from_checkpoint(tmp_path, GATE_UP, expert=10, device=device).dequantize(), gate_up[10])


def test_gate_and_up_each_keep_their_scale(cpu, tmp_path):
    tensors = {}
    for name, scale in (("gate_proj", 1.0), ("up_proj", 4.0)):
        tensors[f"{EXPERTS}.0.{name}.weight"] = torch.ones(24, 32).to(torch.float8_e4m3fn)
        tensors[f"{EXPERTS}.0.{name}.weight_scale"] = torch.tensor(scale)
    w = QuantWeight.from_checkpoint(write(tmp_path, {"quant_method": "fp8"}, tensors), GATE_UP)
    assert w.dequantize().tolist() == [[[1] * 32] * 24 + [[4] * 32] * 24]


@pytest.mark.slow
def test_gpt_oss_beside_transformers_own_reader(cpu, tmp_path):
    tensors, dense = quantized.stacked([quantized.mxfp4() for _ in range(3)])
    named = {f"{GATE_UP}_{end}": tensor for end, tensor in (tensors | {"bias": torch.ones(3, 96)}).items()}
    values = QuantWeight.from_checkpoint(write(tmp_path, {"quant_method": "mxfp4"}, named), GATE_UP).dequantize()
    assert_exact(values, dense)
    assert_exact(values, transformers.integrations.mxfp4.convert_moe_packed_tensors(*tensors.values()).mT)


@pytest.mark.parametrize("layout", ["whole", "halves", "transposed"])
def test_stacked_fp8(cpu, tmp_path, layout):
    """The gate's 192 rows give three blocks with up's, or two of their own."""
    parts = [(H, INNER)] * 2 if layout == "halves" else [(H, 2 * INNER)]
    tensors, values = {}, {}
    for layer, shapes in ((GATE_UP, parts), (DOWN, [(INNER, H)])):
        made = [quantized.stacked([fp8_in_blocks(*shape) for _ in range(3)]) for shape in shapes]
        values[layer] = torch.cat([dense for _, dense in made], 1)
        for end, name in (("", "weight"), ("_scale_inv", "weight_scale_inv")):
            whole = torch.cat([one[name] for one, _ in made], 1)
            tensors[layer + end] = whole.mT if layout == "transposed" else whole
        tensors[f"{layer}_activation_scale"] = torch.ones(3)
    for layer, dense in values.items():
        assert_exact(QuantWeight.from_checkpoint(write(tmp_path, FP8, tensors), layer).dequantize(), dense)


def test_what_cannot_be_stacked_is_named(tmp_path):
    tensors, *_ = by_expert(quantized.gptq, experts=3)

    def without(part):
        return {key: tensor for key, tensor in tensors.items() if part not in key}

    def with_up(**options):
        return tensors | {
            f"{EXPERTS}.1.up_proj.{end}": one for end, one in quantized.gptq(H, INNER, **options)[0].items()
        }

    stack = {GATE_UP: torch.ones(3, 8, 8).to(torch.float8_e4m3fn), f"{GATE_UP}_scale_inv": torch.ones(4, 1, 1)}
    folders = {
        r"experts\.1\.up_proj is in act-order": (GPTQ, with_up(act_order=True), {}),
        r"scheme of .*1\.up_proj is int8": (GPTQ | {"dynamic": {r".*s\.1\.up": {"bits": 8}}}, with_up(bits=8), {}),
        r"3 experts, and the files have no .*experts\.1\.gate_proj": (GPTQ, without("experts.1."), {}),
        r"4 experts, and the files have no .*experts\.3\.": (GPTQ, tensors, {"text_config": {"num_experts": 4}}),
        r"2\.up_proj in .*qzeros is missing": (GPTQ, without("2.up_proj.qzeros"), {}),
        r"no gate, ask for .*experts\.up_proj": (GPTQ, without("gate_proj"), {}),
        "gpt-oss interleaves": (GPTQ, tensors, {"model_type": "gpt_oss"}),
        "numbers of experts": (FP8, stack, {}),
        "it is not quantized": (FP8, {GATE_UP: torch.ones(3, 8, 8)}, {}),
    }
    for message, (config, own, model) in folders.items():
        with pytest.raises(ArgumentError, match=message):
            QuantWeight.from_checkpoint(write(tmp_path, config, own, **model), GATE_UP)
    write(tmp_path, GPTQ, without("gate_proj"))
    assert QuantWeight.from_checkpoint(tmp_path, f"{EXPERTS}.up_proj").shape == (3, INNER, H)
    with pytest.raises(ArgumentError, match="expert is 3, expected 0 to 2"):
        QuantWeight.from_checkpoint(tmp_path, DOWN, expert=3)
