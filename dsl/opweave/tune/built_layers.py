"""A model's linear layers, from the model that transformers builds on the meta device. No weight is read."""

from __future__ import annotations

import json
import tempfile
import warnings
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .linears import Linear, Siblings
from .model_config import Fields

_MAIN_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads")


class NotBuilt(Exception):
    """Why transformers gives no model for a config."""


def built_layers(fields: Fields) -> list[Siblings]:
    model, text = built_model(fields)
    return list(_siblings(model, "", type(text), _size(text, "num_attention_heads"), is_text=False, in_block=False))


@lru_cache(1)
def built_model(fields: Fields) -> tuple[nn.Module, Any]:
    """With the config of its language model."""
    if fields.values.get("model_type") is None:
        raise NotBuilt("it has no model_type")
    try:
        import transformers
    except ImportError:
        raise NotBuilt('transformers is not installed (`pip install ".[transformers]"` adds it)') from None

    of_text = {name: value for name, value in fields.values.items() if name != "text_config"}
    values = dict(fields.whole) if _is_known(fields.whole.get("model_type")) else of_text
    kind, library = values.get("model_type"), f"transformers {transformers.__version__}"
    if not _is_known(kind):
        raise NotBuilt(f"{library} has no model_type {kind!r:.40}")
    try:
        config = _config(values)
        text = config.get_text_config(decoder=None if config.is_encoder_decoder else True)
        model = _on_meta(text, config)
    except Exception as error:  # each architecture fails in ways of its own
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise NotBuilt(f"{library} cannot build this {kind} ({cause:.300})") from None

    heads, key_heads = _size(text, "num_attention_heads"), _size(text, "num_key_value_heads")
    if heads and key_heads and heads % key_heads:  # as when a trimmed config gets a default
        raise NotBuilt(f"{library} gives this {kind} {key_heads} key heads for {heads} heads")
    if type(text) is type(config):  # transformers itself leaves defaults out of a nested config
        _warn_of_defaults(fields, text)
    elif "text_config" not in values:
        for name in _MAIN_SIZES:
            if (size := _size(text, name)) and fields.values.get(name, size) != size:
                raise NotBuilt(f"{library} does not read this {kind}'s {name} outside a text_config")
    return model, text


def _warn_of_defaults(fields: Fields, config: Any) -> None:
    """A default is the size of one model of a family, and a trimmed config may be another's."""
    hidden, heads = _size(config, "hidden_size") or 0, _size(config, "num_attention_heads") or 1
    implied = {"num_key_value_heads": heads, "head_dim": hidden // heads}
    for name in (*_MAIN_SIZES, *implied):
        default = _size(type(config), name)
        if name not in fields.values and default not in (None, implied.get(name)) and default == _size(config, name):
            message = f"{fields.source}: {name} is missing, so it is {config.model_type}'s default, {default}"
            warnings.warn(message, stacklevel=1)


def _is_known(kind: object) -> bool:
    from transformers import CONFIG_MAPPING

    return isinstance(kind, str) and kind in CONFIG_MAPPING


def _config(values: dict[str, Any]) -> Any:
    """Through a file, since only transformers' reader of files knows all that its writer does."""
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        # The dtype is read apart, and may be one that the command overrides.
        plain = {name: value for name, value in values.items() if name not in ("dtype", "torch_dtype")}
        Path(folder, "config.json").write_text(json.dumps(plain, default=str))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, attn_implementation="eager")


def _on_meta(text: Any, whole: Any) -> nn.Module:
    """The language model alone if it has a class, since a tower may need other libraries."""
    from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

    makers: list[Any] = [AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText]
    for config, maker in product((text, whole), makers):
        if type(config) in maker._model_mapping:
            with torch.device("meta"):
                model: nn.Module = maker.from_config(config, dtype=torch.float32, trust_remote_code=False)
            return model
    raise LookupError("it has no language model")


def _size(owner: object, name: str) -> int | None:
    try:
        value = getattr(owner, name)
    except (AttributeError, RuntimeError):  # the second is for a size that differs between layers
        return None
    return value if type(value) is int else None


def _siblings(
    module: nn.Module, name: str, text_type: type, heads: int | None, is_text: bool, in_block: bool
) -> Iterator[Siblings]:
    """Leaves out towers, the layers around the blocks, and routed experts."""
    from transformers import PreTrainedConfig

    if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
        is_text = type(config) is text_type
    linears = {own: linear for own, child in module.named_children() if (linear := _linear(child))}
    if linears and is_text and in_block:
        yield Siblings(name, linears, heads, _size(module, "head_dim"))
    for own, child in module.named_children():
        if own != "experts":
            yield from _siblings(child, own, text_type, heads, is_text, in_block or isinstance(module, nn.ModuleList))


def _linear(module: nn.Module) -> Linear | None:
    from transformers.pytorch_utils import Conv1D

    if not isinstance(module, nn.Linear | Conv1D) or not module.weight.numel():
        return None
    rows, columns = module.weight.shape
    return Linear(rows, columns) if isinstance(module, Conv1D) else Linear(columns, rows)
