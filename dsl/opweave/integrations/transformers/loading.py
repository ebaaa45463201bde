"""`from_pretrained`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...errors import ArgumentError
from ...quant.checkpoint import CONFIG_FIELDS
from ...quant.given import refusing_deep_nesting
from ...quant.shards import Shards
from .sources import CONFIG, WEIGHTS, find_checkpoint
from .vacancies import Vacancies

_METHOD = "opweave"
_HUB_OPTIONS = ("subfolder", "revision", "token", "cache_dir", "local_files_only", "force_download")
_REFUSED = {
    "gguf_file": "opweave does not read GGUF",
    "quantization_config": "the checkpoint's own config says how it is quantized",
    "config": "give the fields to change as keywords",
    **dict.fromkeys(("tp_plan", "tp_size", "distributed_config"), "opweave does not shard a quantized weight"),
    **dict.fromkeys(("state_dict", "variant"), "opweave reads the checkpoint's usual safetensors files"),
    "ignore_mismatched_sizes": "a weight of another shape is an error",
}


def from_pretrained(source: str | os.PathLike[str], *, model_class: Any = None, **keywords: Any) -> Any:
    """A transformers model on opweave's kernels, from a quantized folder or hub id. No layer is ever held dense.

    `model_class` is by default the one that the checkpoint names. `keywords` are those of transformers' own
    `from_pretrained`, such as `device_map`, `dtype` and `attn_implementation`.
    """
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"from_pretrained: source is a {type(source).__name__}, expected a folder or a hub id")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise ArgumentError(f"from_pretrained: model_class is {model_class!r:.60}, expected a class of transformers")
    for name in (name for name in _REFUSED if keywords.get(name)):
        raise ArgumentError(f"from_pretrained takes no {name}: {_REFUSED[name]}")
    hub_options = {name: keywords[name] for name in _HUB_OPTIONS if name in keywords}
    wants_report = keywords.pop("output_loading_info", False)
    with refusing_deep_nesting(f"{CONFIG} or another JSON file in {source}"):
        folder, checkpoint = find_checkpoint(source, hub_options)
    source = os.path.expanduser(source)
    with Shards(folder, "cpu", *([WEIGHTS] if (folder / WEIGHTS).is_file() else [])) as shards:
        files = shards.open_all()
        config, rest = _config(source, keywords)
        if not shards.has_index and files != [WEIGHTS]:
            if len(files) > 1:
                raise ArgumentError(f"{folder} has {', '.join(files)}, and no model.safetensors.index.json")
            config.transformers_weights = files[0]
        vacancies = Vacancies(checkpoint, shards, keywords.get("key_mapping"))
        model, report = (model_class or _named_class(config)).from_pretrained(
            source, config=config, quantization_config=_Config(vacancies), output_loading_info=True, **rest
        )
        for name in sorted(report["missing_keys"]):
            if model_class is None or model.base_model is model or name.startswith(f"{model.base_model_prefix}."):
                raise ArgumentError(f"{folder} has no {name}, which a {type(model).__name__} needs")
        vacancies.fill(model)
    return (model, report) if wants_report else model


def _config(source: str, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Without the checkpoint's method, for which transformers would ask its maker's library. And the other keywords."""
    kept = {name: keywords[name] for name in (*_HUB_OPTIONS, "trust_remote_code", "dtype") if name in keywords}
    asked = {name: value for name, value in keywords.items() if name not in ("dtype", "torch_dtype")}
    try:
        config, rest = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **asked)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"transformers cannot read the {CONFIG} of {source}: {error}") from error
    for holder in (config, config.get_text_config()):
        for name in CONFIG_FIELDS:
            vars(holder).pop(name, None)
    rest = {name: value for name, value in rest.items() if name in keywords}
    return config, {"dtype": keywords.get("torch_dtype", "auto")} | rest | kept


def _named_class(config: Any) -> Any:
    return getattr(transformers, (config.architectures or [""])[0], AutoModelForCausalLM)


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, vacancies: Vacancies) -> None:
        self.quant_method: Any = _METHOD
        # transformers copies configs, and a copy shares a function.
        self.open: Callable[[PreTrainedModel], None] = lambda model: vacancies.open(model)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """It leaves no trace, so the model then moves, trains and saves like one that `quantize` made."""

    quantization_config: _Config

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ArgumentError(
                "from_pretrained: device_map offloads a part of the model to the CPU or the disk, and opweave runs "
                "a quantized weight only where it lies; give it more GPU memory, or the CPU alone"
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ArgumentError(f"from_pretrained: dtype is {dtype}, expected bfloat16, float16 or float32")
        return dtype

    def preprocess_model(self, model: PreTrainedModel, dtype: Any = None, **_: Any) -> None:
        self.quantization_config.open(model)

    def postprocess_model(self, model: PreTrainedModel, **_: Any) -> None:
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        vars(model.config).pop("transformers_weights", None)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False
