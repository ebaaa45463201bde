"""Quantized checkpoints of tiny models, with the dense models that they stand for."""

import copy
import json
import shutil
from functools import partial

import safetensors.torch
import torch
import transformers

import quantized
from adapting import tiny
from helpers import ROOT
from mixtures import mixture

FIXTURES = ROOT / "tests" / "fixtures" / "checkpoints"
TOKENS = torch.arange(3, 15).view(2, 6)
# All matrices are 64 x 64, as in the fixtures, so that a format needs one kernel.
SQUARE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 1}


def llama(**changes):
    return tiny(**SQUARE | changes)


def experts(kind):
    widths = {"moe_intermediate_size": 64} if kind in ("qwen3_moe", "deepseek_v3") else {}
    return mixture(kind, **SQUARE | widths | ({"head_dim": 16} if kind == "deepseek_v3" else {}))


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.cpu()


def assert_same_model(model, expected):
    torch.testing.assert_close(
        logits(model), expected if torch.is_tensor(expected) else logits(expected), atol=2e-3, rtol=2e-3
    )


def copied(name, folder):
    return shutil.copytree(FIXTURES / name, folder / name)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: one for key, one in config.items() if one is not None}))


def edit_tensors(folder, change):
    tensors = {key: one.clone() for key, one in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    safetensors.torch.save_file({key: one.contiguous() for key, one in tensors.items()}, folder / "model.safetensors")


def _small(maker, scale, renamed=None):
    def make(depth, columns):
        tensors, dense = maker(depth, columns)
        tensors[renamed or scale] = tensors.pop(scale) / 32
        return tensors, dense / 32

    return make


GPTQ, IN_GROUPS = partial(quantized.gptq, group=32, version=1), {"bits": 4, "group_size": 32}
PACKERS = {
    "gptq": (_small(GPTQ, "scales"), {"quant_method": "gptq", **IN_GROUPS}),
    "gptq act-order": (
        _small(partial(GPTQ, act_order=True), "scales"),
        {"quant_method": "gptq", "desc_act": True, **IN_GROUPS},
    ),
    "awq": (_small(partial(quantized.awq, group=32), "scales"), {"quant_method": "awq", **IN_GROUPS}),
    "fp8": (
        _small(partial(quantized.fp8, block=(32, 32)), "scale", "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [32, 32]},
    ),
}


def packed_by_hand(model, folder, kind, takes=lambda layer: ".layers." in layer and not layer.endswith("gate")):
    """Saves the model with random codes for the matrices that it `takes`, and returns the model of their values."""
    (make, config), dense = PACKERS[kind], folder.with_name(f"{folder.name}-dense")
    is_conv = model.config.model_type == "gpt2"
    made = {}

    def pack(tensors):
        for key in [key for key, one in tensors.items() if one.dim() == 2 and takes(key.removesuffix(".weight"))]:
            columns, depth = (tensors.pop(key).T if is_conv else tensors.pop(key)).shape
            own, values = make(depth, columns)
            tensors |= {f"{key.removesuffix('weight')}{name}": one for name, one in own.items()}
            made[key] = (values.T if is_conv else values).float()

    for place, change in (folder, pack), (dense, lambda tensors: tensors.update(made)):
        model.save_pretrained(place)
        edit_tensors(place, change)
    edit_config(folder, quantization_config=config)
    return type(model).from_pretrained(dense, experts_implementation="eager")


def gpt_oss_in_mxfp4(folder):
    model = experts("gpt_oss")
    dense, tensors = copy.deepcopy(model), {}
    for name, stack in dense.named_parameters():
        if stack.dim() == 3:
            own, values = quantized.stacked([quantized.mxfp4(*stack.shape[1:]) for _ in stack])
            tensors |= {f"{name}_blocks": own["blocks"], f"{name}_scales": own["scales"] - 4}
            stack.copy_(values.mT / 16)
        else:
            tensors[name] = stack
    model.save_pretrained(folder)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return dense


def by_compressed_tensors(folder, preset, model):
    """Its own library calibrates and packs it."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = 32
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for layer in (one for one in model.modules() if hasattr(one, "weight_scale")):
        weight, whole = layer.weight.data, None
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        groups = weight.view(len(weight), layer.weight_scale.shape[1], -1)
        scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, whole)
        layer.weight_scale.data = scale.to(layer.weight_scale.dtype)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))


def by_transformers_alone(folder):
    """Dequantized by compressed-tensors, with its inputs left as they are."""
    config = transformers.CompressedTensorsConfig(dequantize=True)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    for layer in model.modules():
        layer.quantization_enabled = False
    return model
