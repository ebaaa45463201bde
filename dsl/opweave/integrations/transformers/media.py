"""Images, videos and audio: which layers see them in place of the batch's rows, and whose they are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.generic import ModelOutput

from ...errors import ArgumentError
from .batches import is_capturing

KINDS = ("image", "video", "audio")


def placeholders_of(module: nn.Module) -> dict[str, int]:
    """The token that stands in a prompt for each kind's features."""
    if not isinstance(module, PreTrainedModel):
        return {}
    configs = [*_parts(module.config), module.config]
    tokens = [(kind, getattr(config, f"{kind}_token_id", None)) for config in configs for kind in KINDS]
    return {kind: token for kind, token in tokens if type(token) is int}


def towers_of(model: nn.Module) -> set[nn.Module]:
    """The modules of a model in several parts that are outside its text model: towers, and their connectors."""
    towers: set[nn.Module] = set()
    for whole in model.modules():
        if not (isinstance(whole, PreTrainedModel) and (parts := _parts(whole.config))):
            continue
        text = whole.config.get_text_config()
        if text is not whole.config:
            own = [one for one in whole.modules() if getattr(one, "config", None) is text]
            own += filter(None, [whole.get_output_embeddings()])  # type: ignore[no-untyped-call]
            inside = {inner for one in own for inner in one.modules()}
            towers.update(one for one in whole.modules() if inside.isdisjoint(one.modules()))
            continue
        for parent in whole.modules():
            for child in parent.children():
                if any(getattr(child, "config", None) is part for part in parts) and isinstance(child, PreTrainedModel):
                    towers.update((child if isinstance(parent, PreTrainedModel) else parent).modules())
    return towers


def _parts(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return [part for part in parts if isinstance(part, PreTrainedConfig)]


def media_in(inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each such input, with its kind."""
    return [(_kind(name), value) for name, value in inputs.items() if _is_media(name, value)]


def _is_media(name: str, value: Any) -> bool:
    if value is None or "mask" in name or "inputs_embeds" in name:
        return False
    return "pixel_values" in name or (isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 1)


def _kind(name: str) -> str:
    is_audio = "audio" in name or name.startswith(("input_features", "input_values"))
    return "video" if "video" in name else "audio" if is_audio else "image"


@dataclass
class Inputs:
    """One call's arguments. Only a tower with adapters asks about their values, which waits for the device."""

    given: Mapping[str, Any]
    placeholders: Mapping[str, int]

    @cached_property
    def media(self) -> list[tuple[str, Any]]:
        return media_in(self.given)

    @cached_property
    def rows_with_one_each(self) -> int | None:
        """The number of rows, if each has one item of every kind: there are as many, and no row is without."""
        lengths = {len(value) for _, value in self.media}
        prompts = next((one for one in map(self.given.get, ("input_ids", "inputs_embeds")) if one is not None), None)
        if prompts is not None and self.placeholders:
            lengths.add(len(prompts))
            counts = (self.placeholders_by_row(kind) for kind in {kind for kind, _ in self.media})
            if len(lengths) > 1 or not all(one and all(one) for one in counts):
                return None
        return lengths.pop() if len(lengths) == 1 else None

    def placeholders_by_row(self, kind: str) -> list[int] | None:
        ids = self.given.get("input_ids")
        if not (isinstance(ids, Tensor) and ids.dim() == 2) or is_capturing():
            return None
        counts = {other: (ids == token).sum(1).tolist() for other, token in self.placeholders.items()}
        found = {other: by_row for other, by_row in counts.items() if any(by_row)}
        if len(found) == 1 and {other for other, _ in self.media} == {kind}:  # some spell a video as images
            return next(iter(found.values()))
        return found.get(kind)


def picked(results: Sequence[Any], choices: Tensor) -> Any:
    """Features fill the placeholders in order, so feature i comes from `results[choices[i]]`."""
    first = results[0]
    if (sizes := [_features(one) for one in _tensors(first)]) and sum(sizes) == len(choices):
        return _picked_in_turn(results, iter(choices.split(sizes)))
    if isinstance(first, ModelOutput):
        for name in list(vars(first)):
            setattr(first, name, picked([getattr(result, name) for result in results], choices))
    elif isinstance(first, list | tuple):
        return type(first)(picked(same, choices) for same in zip(*results))
    elif isinstance(first, Tensor) and not all(torch.equal(first, other) for other in results[1:]):
        return _Unplaced()
    return first


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for one in value:
            yield from _tensors(one)


def _features(tensor: Tensor) -> int:
    return prod(tensor.shape[:-1])


def _picked_in_turn(results: Sequence[Any], choices: Iterator[Tensor]) -> Any:
    if isinstance(first := results[0], list | tuple):
        return type(first)(_picked_in_turn(same, choices) for same in zip(*results))
    if isinstance(first, Tensor):
        own = next(choices).to(first.device).view(*first.shape[:-1], *[1][: first.dim()])
        for number, other in enumerate(results[1:], 1):
            first = torch.where(own == number, other, first)
    return first


class _Unplaced:
    """In place of a tower's result that has no placeholders. Most, such as its hidden states, are never used."""

    @staticmethod
    def _refuse(*_: object, **__: object) -> NoReturn:
        raise ArgumentError(
            "use() got several names, and this model's inputs do not tell whose features its tower made; "
            "run each adapter's rows as a batch of their own, with one string for use()"
        )

    __torch_function__ = __getitem__ = __len__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()
