"""One call of the model inside `use`: whose rows each layer sees, and which layers it reached."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .batches import Batch, is_capturing
from .media import Inputs

if TYPE_CHECKING:
    from .sites import Site
    from .training import Copies

_backward_number = torch._C._current_graph_task_id  # -1 outside any


class UnknownRows(ArgumentError):
    def __init__(self, batch: Batch, layer: Site, shape: Sequence[int]) -> None:
        if batch.is_packed:
            super().__init__(
                f"{layer.name} got an input that starts with the axes {list(shape)}, and continuous batching packed "
                f"{batch.seen_by(layer).rows} tokens; expected those in order, or Adapters cannot tell whose they are"
            )
            return
        expected = (
            "the model's inputs to tell whose images or audio those are"
            if layer.is_in_tower
            else "one name for each row, in a layer that sees the rows along its first axis"
        )
        super().__init__(
            f"use() got {batch.rows} names, and {layer.name} got an input that starts with the axes {list(shape)}; "
            f"expected {expected}. One string for use() serves any input"
        )

    def __reduce__(self) -> tuple[object, ...]:
        return ArgumentError, self.args


class Pass:
    """Of a `forward`. `use` and `generate` have one too, for the layers that are called outside any."""

    def __init__(
        self, batch: Batch, inputs: Inputs, heights: tuple[int, ...], copies: Copies | None = None,
        *, is_forward: bool, is_generating: bool,
    ) -> None:  # fmt: skip
        self.batch, self.is_forward, self.is_generating = batch, is_forward, is_generating
        self.copies = copies  # of the trainable adapters' layers. With None, the pool has their latest weights
        self.backward = _backward_number()
        self.heights = heights  # what a first axis may be: the rows, or each repeated for its beams
        self.called: set[str] = set()
        self.read: set[str] = set()  # layers whose weight was asked for, by themselves or by another module
        self.heights_seen: set[int] = set()
        self.expanded: set[nn.Module] = set()  # models that `generate` has called with beams
        self._counts: set[int] = set()  # of tokens: flattened rows have one that a layer has seen before
        self._is_time_first = False
        self.take(inputs)

    def take(self, inputs: Inputs) -> None:
        """Towers may run next, whatever has run before."""
        self.inputs, self._text_has_run = inputs, False
        self._tokens_by_shape: dict[Sequence[int], int] = {}

    def again(self, copies: Copies | None) -> Pass:
        """For a checkpoint, whose layers must see what they would see now."""
        run = copy.copy(self)
        run.copies, run._tokens_by_shape = copies, dict(self._tokens_by_shape)
        return run

    def note_called(self, layer: Site) -> None:
        self.called.add(layer.name)

    def note_read(self, layer: Site) -> None:
        self.read.add(layer.name)

    def tokens(self, layer: Site, x: Tensor) -> int:
        """Of the layer's input, which come in a run of one length for each row. 0 leaves the layer to its base."""
        self.called.add(layer.name)
        shape = x.shape[: x.dim() - layer.trailing_axes]
        if tokens := self._tokens_by_shape.get(shape):
            return tokens
        if self.batch.is_for_all:
            if self.batch.is_packed and not self.batch.seen_by(layer).has_tokens_first(x, shape):
                if self._is_needed(layer):
                    raise UnknownRows(self.batch, layer, shape)
                return 0
            self._tokens_by_shape[shape] = tokens = prod(shape)
            return tokens
        if layer.is_in_tower and not self._text_has_run and self.inputs.media:  # after the text come only heads
            are_rows = self._is_needed(layer) and self._media_are_rows(shape)
        else:
            are_rows = self._text_is_rows(layer, x, shape)
        if not are_rows and self._is_needed(layer):
            raise UnknownRows(self.batch, layer, shape)
        return prod(shape) if are_rows else 0

    def _is_needed(self, layer: Site) -> bool:
        """A graph would go on leaving the layer out, whatever adapters came later."""
        return layer.name in self.batch.layers or (layer.is_held and is_capturing())

    def _any_order_will_do(self) -> bool:
        return self.batch.is_uniform and not is_capturing()

    def _media_are_rows(self, shape: Sequence[int]) -> bool:
        if self._any_order_will_do():
            return True
        if (height := self.inputs.rows_with_one_each) not in self.heights or not shape:
            return False
        # Without placeholders all rows' pictures are alike, so each has as many windows or frames.
        may_fold = self.is_generating and not self.inputs.placeholders and len(shape) > 1
        return shape[0] == height or (may_fold and shape[0] % height == 0)

    def _text_is_rows(self, layer: Site, x: Tensor, shape: Sequence[int]) -> bool:
        if not shape:
            return False
        is_flat = layer.trailing_axes == 1 and len(shape) == 1
        if shape[0] not in self.heights and not (is_flat and shape[0] in self._counts):
            return False
        if not is_flat:
            self.heights_seen.add(shape[0])
            self._counts.add(prod(shape))
        is_text = layer.trailing_axes == 1 and not layer.is_in_tower  # an embedding runs ahead of the towers
        self._text_has_run |= is_text
        is_square = len(shape) > 1 and shape[1] > 1 and shape[1] in self.heights
        if is_square and not self._any_order_will_do():
            self._is_time_first = self._is_time_first or self._is_transposed(x)
            return not self._is_time_first
        if self._is_time_first and is_flat and shape[0] not in self.heights:
            return False
        if is_text:
            self._tokens_by_shape[shape] = prod(shape)
        return True

    def _is_transposed(self, x: Tensor) -> bool:
        """A model that puts time first has swapped the axes of its hidden states, or those of its tokens."""
        if 0 < x.stride(0) < x.stride(1):
            return True
        given = self.inputs.given
        if x.is_floating_point() or not isinstance(ids := given.get("input_ids"), Tensor) or ids.dim() != 2:
            return False
        is_given = any(isinstance(one, Tensor) and one.data_ptr() == x.data_ptr() for one in given.values())
        return not (is_given or is_capturing()) and torch.equal(x, ids.T.to(x.device))


class Traced:
    """What torch.compile sees of a pass. It would compile again for other names, or as the records of a pass grew."""

    def __init__(self, run: Pass) -> None:
        self.batch, self._repeats = run.batch, run.heights[-1] // run.batch.rows
        self.copies, self.is_forward, self.is_generating = run.copies, run.is_forward, run.is_generating

    def note_called(self, layer: Site) -> None:
        layer.is_called_in_a_trace = True

    def note_read(self, layer: Site) -> None:
        layer.is_read_in_a_trace = True

    def tokens(self, layer: Site, x: Tensor) -> int:
        layer.is_called_in_a_trace = True
        shape, rows = x.shape[: x.dim() - layer.trailing_axes], self.batch.rows
        if self.batch.is_packed and layer.is_held and not self.batch.seen_by(layer).has_tokens_first(x, shape):
            raise UnknownRows(self.batch, layer, shape)
        if self.batch.is_for_all or not layer.is_held:
            return prod(shape)
        if layer.is_in_tower and layer.has_placeholders:
            if layer.has_adapters:
                raise UnknownRows(self.batch, layer, shape)
            return 0
        is_flat = layer.trailing_axes == 1 and len(shape) == 1
        if not (shape and (shape[0] % rows == 0 if is_flat else shape[0] in (rows, rows * self._repeats))):
            raise UnknownRows(self.batch, layer, shape)
        return prod(shape)


class Context:
    """The pass that this thread or task is in."""

    def __init__(self) -> None:
        self.eager: ContextVar[Pass | None] = ContextVar("opweave_pass", default=None)
        self.in_backward: Callable[[], Pass | None] = lambda: None  # finds the pass that a checkpoint runs again
        self._mirror = _Mirror()

    def current(self) -> Pass | Traced | None:
        if torch.compiler.is_compiling():
            return self._mirror.traced
        return run if (run := self.eager.get()) and run.is_forward else self.running()

    def running(self) -> Pass | None:
        """A `use` around `backward()` says nothing of the forward that autograd runs again."""
        run = self.eager.get()
        if (run and run.is_forward) or _backward_number() == (run.backward if run else -1):
            return run
        return self.in_backward()

    @contextmanager
    def inside(self, run: Pass | None) -> Iterator[None]:
        """With None, the model is the base model."""
        token, mirrored, self._mirror.traced = self.eager.set(run), self._mirror.traced, Traced(run) if run else None
        try:
            yield
        finally:
            self.eager.reset(token)
            self._mirror.traced = mirrored


class _Mirror(threading.local):
    """torch.compile cannot read a context variable."""

    def __init__(self) -> None:
        self.traced: Traced | None = None
