"""Stands in for a module that some adapters have their own weights for, and gives each row its adapter's result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map
from transformers import Cache

from ...errors import ArgumentError
from .batches import Batch, is_capturing
from .own_modules import OwnModule, Rows, writes_to_the_cache
from .passes import Context, Pass, Traced, UnknownRows
from .patches import Patches
from .sites import Site

if TYPE_CHECKING:
    from .own_pool import Held


@dataclass(frozen=True)
class Option:
    held: Held
    own: OwnModule
    call: Callable[..., Any]


class Switch(Site):
    """The model's module always gets all rows, since the layers in it may have other adapters' LoRA."""

    def __init__(self, name: str, module: nn.Module, context: Context) -> None:
        super().__init__(name, module, context)
        self.options: tuple[Option, ...] = ()
        self.trailing_axes = 0 if isinstance(module, nn.Embedding) else 1
        self._inner = {inner for inner, _ in module.named_modules(prefix=name)} - {name}
        self._writes_to_the_cache = writes_to_the_cache(module)
        self._uncompiled = torch.compiler.disable(self.forward)

    @property
    def is_held(self) -> bool:
        return len(self.options) > 0  # torch 2.11 cannot trace bool of a tuple

    def install(self, patches: Patches) -> None:
        super().install(patches)
        for inner in list(self.module.modules())[1:]:
            self._watch(inner, patches)

    def was_read(self, run: Pass) -> bool:
        return super().was_read(run) or not self._inner.isdisjoint(run.called)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if not (options := self.options) or (run := self._current()) is None:
            return self._base(*arguments, **keywords)
        if run.batch.is_packed and self._writes_to_the_cache:  # no request was admitted with one of these options
            return self._base(*arguments, **keywords)
        if isinstance(run, Traced) and run.batch.training is not None:  # or adapters without a row would get gradients
            return self._uncompiled(*arguments, **keywords)
        # A graph serves later batches too, so it runs every option on all rows.
        is_graph = isinstance(run, Traced) or is_capturing()
        if not (is_graph or (options := tuple(self._in_use(run)))):
            return self._base(*arguments, **keywords)
        run.note_called(self)
        batch, given = run.batch.seen_by(self), tree_leaves((arguments, keywords))
        tensors = [one for one in given if isinstance(one, Tensor)]
        if not is_graph and batch.is_uniform:
            return tree_map(partial(_widened, options), self._alone(options[0], arguments, keywords))
        if not tensors or keywords.get("cache") is not None or any(isinstance(one, Cache) for one in given):
            cause = "writes to a cache" if tensors else "gets no tensor"
            raise ArgumentError(
                f"an adapter has its own {self.name}, which {cause}, so it needs a batch to itself and no graph"
            )
        x, axis = tensors[0], self._axis(run, batch, tensors[0])
        if is_graph or len(tensors) > 1 or not any(one is x for one in (*arguments, *keywords.values())):
            return self._on_all_rows(batch, options, x, axis, arguments, keywords)
        return self._on_their_rows(batch, options, x, axis, arguments, keywords)

    def _in_use(self, run: Pass | Traced) -> list[Option]:
        options = [one for one in self.options if one.held.name in run.batch.seen_by(self).targets]
        if run.copies is None:
            return options
        return [replace(one, call=one.held.for_training(self.name)) if one.held.masters else one for one in options]

    def _axis(self, run: Pass | Traced, batch: Batch, x: Tensor) -> int:
        shape = x.shape[: x.dim() - self.trailing_axes]
        axis = batch.packed_axis(x, shape) if batch.is_packed else 0 if run.tokens(self, x) else None
        if axis is None or not shape or shape[axis] % batch.rows:
            raise UnknownRows(run.batch, self, shape)
        return axis

    def _alone(self, option: Option, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if not isinstance(option.own, Rows):
            return option.call(*arguments, **keywords)
        x = (*arguments, *keywords.values())[0]
        known = torch.where(x < option.own.width.models, x, 0) if self._adds_tokens(option) else x
        return option.call(x, _call_with(self._base, x, known, arguments, keywords))

    def _on_their_rows(
        self, batch: Batch, options: Sequence[Option], x: Tensor, axis: int, arguments: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:  # fmt: skip
        by_name = {one.held.name: one for one in options}
        groups, base, results = batch.groups(tuple(by_name), x.shape[axis], x.device), None, []
        if None in groups.places or any(isinstance(one.own, Rows) for one in options):
            base = self._of_the_model(batch, options, x, axis, arguments, keywords)
        for name, places in groups.places.items():
            picked = partial(self._picked, batch, x.shape[axis], axis, places)
            if name is None:
                results.append(tree_map(picked, base))
            elif isinstance(by_name[name].own, Rows):
                results.append(by_name[name].call(picked(x), picked(base)))
            else:
                results.append(_call_with(by_name[name].call, x, picked(x), arguments, keywords))

        def joined(*parts: Any) -> Any:
            if not isinstance(parts[0], Tensor):
                return parts[0]
            for part, places in zip(parts, groups.places.values()):
                self._check_rows(batch, len(places), axis, part)
            return torch.cat([_widened(options, part, *parts) for part in parts], axis).index_select(
                axis, groups.unsort
            )

        return tree_map(joined, *results)

    def _on_all_rows(
        self, batch: Batch, options: Sequence[Option], x: Tensor, axis: int, arguments: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:  # fmt: skip
        result = base = self._of_the_model(batch, options, x, axis, arguments, keywords)
        for option in options:
            if isinstance(option.own, Rows):
                known = x if self.trailing_axes else torch.where(self._mask(batch, option, x, axis), x, 0)
                own = option.call(known, base)
            else:
                own = option.call(*arguments, **keywords)
            result = tree_map(partial(self._chosen, batch, option, x.shape[axis], axis), own, result)
        return result

    def _of_the_model(
        self, batch: Batch, options: Sequence[Option], x: Tensor, axis: int, arguments: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:  # fmt: skip
        """An embedding gets token 0 in place of those that a row's adapter has added."""
        known = x
        for option in options:
            if option.own.width is not None and self._adds_tokens(option):
                known = torch.where(self._mask(batch, option, x, axis) & (x >= option.own.width.models), 0, known)
        return _call_with(self._base, x, known, arguments, keywords)

    def _adds_tokens(self, option: Option) -> bool:
        own = option.own
        return not self.trailing_axes and isinstance(own, Rows) and own.width.own > own.width.models

    def _mask(self, batch: Batch, option: Option, like: Tensor, axis: int) -> Tensor:
        slots = batch.slots_along(like.shape[axis], like.device)
        return (slots == option.held.slots[like.device]).view(-1, *[1] * (like.dim() - axis - 1))

    def _chosen(self, batch: Batch, option: Option, length: int, axis: int, own: Any, others: Any) -> Any:
        if not isinstance(own, Tensor):
            return others
        self._check_rows(batch, length, axis, own)
        mask = self._mask(batch, option, own, axis)
        return torch.where(mask, _widened([option], own, others), _widened([option], others, own))

    def _picked(self, batch: Batch, length: int, axis: int, places: Tensor, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        self._check_rows(batch, length, axis, value)
        return value.index_select(axis, places)

    def _check_rows(self, batch: Batch, length: int, axis: int, result: Tensor) -> None:
        if result.dim() <= axis or (result.shape[axis] != length and batch.rows > 1):
            raise ArgumentError(
                f"an adapter has its own {self.name}, which turns {length} rows into the shape {list(result.shape)}, "
                "so it needs a batch to itself and no graph"
            )


def _call_with(
    function: Callable[..., Any], old: Tensor, new: Tensor, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    arguments = [new if one is old else one for one in arguments]
    return function(*arguments, **{name: new if one is old else one for name, one in keywords.items()})


def _widened(options: Sequence[Option], result: Any, *others: Tensor) -> Any:
    """A label or a token that a row's head lacks has the logit -inf, so no softmax or argmax sees it."""
    widths = [one.own.width for one in options if not isinstance(one.own.module, nn.Embedding)]
    if not (isinstance(result, Tensor) and result.is_floating_point() and result.dim()):
        return result
    least = [width.least for width in widths if width is not None and width.own == result.shape[-1]]
    missing = max([result.shape[-1], *least, *(one.shape[-1] for one in others)]) - result.shape[-1]
    return pad(result, (0, missing), value=-inf) if missing and result.dim() > 1 else result
