"""Gradient checkpointing runs a forward again in the backward, after `use` has ended and maybe in another thread."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .batches import Batch
from .layers import Layer
from .passes import Context, Pass
from .patches import Patches
from .slots import Pooled

_FUNCTION = "_gradient_checkpointing_func"
_MOST_SPANS = 4096
_next_node = torch._C._autograd._get_sequence_nr


@dataclass(frozen=True)
class Use:
    """A batch without its tensors."""

    names: Sequence[str | None]
    is_for_all: bool
    targets: Mapping[str, frozenset[str]]

    @staticmethod
    def of(batch: Batch) -> Use:
        return Use(batch.names, batch.is_for_all, batch.targets)


@dataclass(eq=False)
class _Span:
    """The nodes that autograd made inside one `use`. Each thread numbers its own."""

    use: Use
    thread: int
    first: int
    end: float = inf


class Checkpoints:
    def __init__(
        self, model: nn.Module, layers: Mapping[str, Layer], patches: Patches, context: Context,
        again: Callable[[Use], Callable[[], Pass]],
    ) -> None:  # fmt: skip
        self._patches, self._context, self._again = patches, context, again
        by_module = {layer.module: name for name, layer in layers.items()}
        self._blocks = {
            block: [by_module[one] for one in block.modules() if one in by_module]
            for block in model.modules()
            if hasattr(block, "gradient_checkpointing")
        }
        self._stand_ins: dict[nn.Module, object] = {}
        self._open: list[_Span] = []
        self._spans = deque[_Span](maxlen=_MOST_SPANS)
        context.in_backward = self._find

    def install(self) -> None:
        """Before each pass, since transformers sets a block's function whenever checkpointing is turned on."""
        for block, names in self._blocks.items():
            if (function := vars(block).get(_FUNCTION)) is not self._stand_ins.get(block) and function:
                self._stand_ins[block] = self._keeping_the_pass(function, names)
                self._patches.put(block, _FUNCTION, self._stand_ins[block])

    def _keeping_the_pass(self, checkpoint: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
        """A block's weights become inputs of its checkpoint, so that a reentrant one hands their gradients on."""

        def checkpoint_in_a_pass(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or (run := self._context.running()) is None:
                return checkpoint(function, *arguments, **keywords)
            own = {name: run.copies[name] for name in names if name in run.copies} if run.copies else {}
            fields = {name: [part for part, one in own[name].tensors.items() if one.requires_grad] for name in own}
            weights = [getattr(own[name], part) for name in own for part in fields[name]]
            # The function lives as long as the loss, and must not keep the weights.
            bare = _with_weights(own, fields, [None] * len(weights))
            kept, count, is_first = run.again(None if run.copies is None else {}), len(arguments), True

            def in_its_pass(*inputs: Any, **options: Any) -> Any:
                nonlocal is_first
                if is_first:
                    is_first = False
                    return function(*inputs[:count], **options)
                self._again(Use.of(kept.batch))
                again = kept.again(None if kept.copies is None else _with_weights(bare, fields, inputs[count:]))
                with self._context.inside(again):
                    return function(*inputs[:count], **options)

            return checkpoint(in_its_pass, *arguments, *weights, **keywords)

        return checkpoint_in_a_pass

    @contextmanager
    def noting(self, batch: Batch) -> Iterator[None]:
        """For the checkpoints that a model makes with torch's own function."""
        self._open.append(span := _Span(Use.of(batch), threading.get_ident(), _next_node()))
        try:
            yield
        finally:
            span.end = _next_node()
            if span.end > span.first:
                self._spans.append(span)
            self._open.remove(span)

    def _find(self) -> Pass | None:
        """In the `use` that made the node whose backward runs now."""
        node: Any = torch._C._current_autograd_node()
        if node is None:
            return None
        if (key := f"opweave {id(self)}") not in node.metadata:
            use = self._use_at(node._sequence_nr())
            node.metadata[key] = use and self._again(use)()
        run: Pass | None = node.metadata[key]
        if run and not torch.is_grad_enabled():  # inside a nested reentrant checkpoint, whose node is the latest
            self._spans.append(_Span(Use.of(run.batch), threading.get_ident(), _next_node() - 1, _next_node()))
        return run

    def _use_at(self, number: int) -> Use | None:
        spans = [span for span in (*self._spans, *self._open) if span.first <= number < span.end]
        if len({span.thread for span in spans}) > 1 and len({tuple(span.use.names) for span in spans}) > 1:
            raise ArgumentError(
                "several threads have run use(), and a checkpoint does not tell whose it is; "
                "enter use() inside the checkpointed function"
            )
        return min(spans, key=lambda span: (-span.first, span.end)).use if spans else None


def _with_weights(
    slots: Mapping[str, Pooled], fields: Mapping[str, Sequence[str]], weights: Sequence[Tensor | None]
) -> dict[str, Pooled]:
    each: Iterator[Any] = iter(weights)
    return {name: replace(one, **{part: next(each) for part in fields[name]}) for name, one in slots.items()}
