"""`save_pretrained`."""

from __future__ import annotations

import copy
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from ...errors import ArgumentError
from ...quant import QuantWarning, compressed, stacks
from ...quant.checkpoint import OLDER_CONFIGS
from ...quant.given import Given
from ...quant.shards import INDEX
from ...quant.stored import Stored
from ...runtime.folders import replacing, writing
from .patches import ATTACHED
from .quant_module import QuantModule
from .saved_names import OF_AN_EXPERT, as_saved
from .sources import CONFIG, WEIGHTS

_OLD_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def save_pretrained(
    model: PreTrainedModel, folder: str | os.PathLike[str], *, max_shard_bytes: int = 5 * 10**9
) -> None:
    """Write a model from `quantize` or `from_pretrained` in the compressed-tensors format, whole or not at all.

    It replaces an older model in the folder, and leaves other files there, such as a tokenizer's.
    """
    given = Given("save_pretrained")
    if not isinstance(model, PreTrainedModel):
        raise given.error(f"model is a {type(model).__name__}, expected a model of transformers")
    if any(module in ATTACHED or hasattr(module, "lora_A") for module in model.modules()):
        raise given.error("the model has adapters, which are saved apart; remove them first")
    given.count("max_shard_bytes", max_shard_bytes)
    if not (matrices := dict(_matrices(model))):
        raise given.error("no layer is quantized; call quantize first, or the model's own save_pretrained")
    layouts = compressed.layouts({layer: stored for layer, (_, stored) in matrices.items()})
    config = _config(model, {name: layouts[layer] for layer, (own, _) in matrices.items() for name in (layer, own)})
    dense = _dense_tensors(model)
    _warn_of_experts(layouts)

    def layers() -> Iterator[dict[str, Tensor]]:
        yield from ({key: tensor} for key, tensor in dense.items())
        for layer, (_, stored) in matrices.items():
            yield {f"{layer}.{name}": one for name, one in compressed.tensors(stored, layouts[layer]).items()}

    def is_outdated(name: str) -> bool:
        return name in (INDEX, *OLDER_CONFIGS) or bool(_OLD_WEIGHTS.fullmatch(name))

    folder = Path(folder).expanduser()
    with replacing(folder, is_outdated, last=CONFIG) as scratch:
        _write_shards(folder, scratch, layers(), max_shard_bytes)
        if model.can_generate():
            with writing(folder / "generation_config.json"):
                model.generation_config.to_json_file(scratch / "generation_config.json")
        with writing(folder / CONFIG):
            if model._auto_class:
                custom_object_save(model, scratch, config=config)
            config.save_pretrained(scratch)


def _matrices(model: PreTrainedModel) -> Iterator[tuple[str, tuple[str, Stored]]]:
    """By its layer's name in the files, each matrix's name in the model and its views."""
    for owner, module in model.named_modules(remove_duplicate=False):
        for name, weight in module.weights.items() if isinstance(module, QuantModule) else ():
            given, stored = Given(f"save_pretrained: {owner}.{name}"), weight._stored
            saved = {
                key.removesuffix(".weight"): one
                for key, one in as_saved(model, f"{owner}.{name}", weight.shape).items()
            }
            if stored.experts is None:
                if module.is_transposed or list(saved.values()) != [weight.shape]:
                    raise given.error("compressed-tensors holds only linear layers that are saved as they run")
                yield next(iter(saved)), (owner, stored)
                continue
            if module.is_transposed or not all(len(shape) == 2 for shape in saved.values()):
                raise given.error("this model's files stack the experts, and compressed-tensors has a layer for each")
            starts = [0] * stored.experts
            for layer, (rows, _) in saved.items():
                found = OF_AN_EXPERT.fullmatch(layer)
                assert found
                start = starts[expert := int(found[2])]
                yield layer, (layer, stacks.rows_of(stored.matrix(expert), start, start + rows))
                starts[expert] += rows


def _warn_of_experts(layouts: dict[str, compressed.Layout]) -> None:
    experts = {layout for layer, layout in layouts.items() if ".experts." in layer}
    if any(layout.scheme == "nvfp4" or not layout.is_symmetric for layout in experts):
        warnings.warn(
            "save_pretrained: transformers 5.27 reads neither the zero points of experts nor their NVFP4 global "
            "scales, so load this folder with opweave's from_pretrained",
            QuantWarning, stacklevel=3,
        )  # fmt: skip


def _dense_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """`state_dict` would decode the quantized ones."""
    state: dict[str, Tensor] = {}
    for owner, module in model.named_modules(remove_duplicate=False):
        saver = nn.Module if isinstance(module, QuantModule) else type(module)
        saver._save_to_state_dict(module, state, f"{owner}." if owner else "", False)
    for name in (name for name, tensor in state.items() if tensor.is_meta):
        raise ArgumentError(f"save_pretrained: {name} is offloaded or was never loaded")
    tied = {
        name for name, source in model.all_tied_weights_keys.items() if _is_same(state.get(name), state.get(source))
    }
    left_out = tied.union(model._keys_to_ignore_on_save or ())
    kept: dict[str, Tensor] = revert_weight_conversion(model, {key: state[key] for key in state if key not in left_out})
    return kept


def _is_same(one: Tensor | None, other: Tensor | None) -> bool:
    return one is not None and other is not None and one.is_set_to(other)


def _config(model: PreTrainedModel, layouts: dict[str, compressed.Layout]) -> Any:
    """transformers finds a layer by its name in the model, and vLLM by that in the files, so both are listed."""
    dense = [
        name
        for owner, module in model.named_modules(remove_duplicate=False)
        if getattr(weight := module._parameters.get("weight"), "ndim", 0) == 2 and not isinstance(module, nn.Embedding)
        for name in (owner, *as_saved(model, f"{owner}.weight", weight.shape))
    ]
    dense += [
        layer
        for name, stack in model.named_parameters()
        if stack.dim() == 3
        for layer in as_saved(model, name, stack.shape)
        if OF_AN_EXPERT.fullmatch(layer.removesuffix(".weight"))
    ]
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = compressed.config(layouts, [name.removesuffix(".weight") for name in dense])
    return config


def _write_shards(folder: Path, scratch: Path, layers: Iterable[dict[str, Tensor]], most: int) -> None:
    """The host holds one shard at a time."""
    keys: list[list[str]] = []
    total = 0
    for number, shard in enumerate(_shards(layers, most), 1):
        with writing(f"shard {number} of {folder / WEIGHTS}", SafetensorError):
            safetensors.torch.save_file(shard, scratch / str(number), {"format": "pt"})
        keys.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    names = [f"model-{at:05}-of-{len(keys):05}.safetensors" for at in range(1, len(keys) + 1)]
    for number, name in enumerate(names if len(names) > 1 else [WEIGHTS], 1):
        (scratch / str(number)).rename(scratch / name)
    if len(names) > 1:
        places = {key: name for name, own in zip(names, keys) for key in own}
        with writing(folder / INDEX):
            (scratch / INDEX).write_text(
                json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
            )


def _shards(layers: Iterable[dict[str, Tensor]], most: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for layer in layers:
        if (size := size + (own := sum(tensor.nbytes for tensor in layer.values()))) > most and shard:
            yield shard
            shard, size = {}, own
        # safetensors refuses tensors that share memory.
        shard |= {key: one.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, one in layer.items()}
    yield shard
