"""Runs a traced body's stages in float64, with a bound on each value's error."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch

from ..analysis.bounds import Facts
from ..analysis.conflicts import accumulated, addend, colliding_loops
from ..analysis.ordering import with_order_settled
from ..errors import BadValueError
from ..ir import nodes
from ..ir.nodes import Node, find
from ..ir.program import (
    Loop,
    Ranking,
    Recurrence,
    Refinement,
    Sorting,
    Store,
    Tensor,
    by_ordered_loop,
    tensors_read,
)
from . import arithmetic, standings
from .arithmetic import Bounded
from .expressions import Expressions, Place

_CHUNK_ELEMENTS = 1 << 22
Sample = Callable[[Store, Loop, int], torch.Tensor | None]  # which of a loop's iterations to run, or None for all


class Evaluator(Expressions):
    def elements_read(self) -> dict[str, torch.Tensor]:
        """For each argument, a mask of the elements that the spec reads."""
        self._read = {name: torch.zeros_like(tensor, dtype=torch.bool) for name, tensor in self._arguments.items()}
        self.run()
        return self._read

    def entries_read(self, tensor: Tensor) -> torch.Tensor:
        """The same for one argument, computing no more than its indices and the conditions on whole numbers."""
        self._watched = tensor
        self._read = {tensor.name: torch.zeros_like(self._arguments[tensor.name], dtype=torch.bool)}
        self.check_accesses()
        return self._read[tensor.name]

    def run(self, sample: Sample | None = None) -> dict[str, Bounded]:
        """The written tensors. An element that was never stored, or that `sample` left out, has an infinite bound."""
        for stage in self._body.stages:
            if isinstance(stage, Store):
                self._run_store(stage, sample)
            elif isinstance(stage, Sorting):
                self._run_sorting(stage)
            elif isinstance(stage, Ranking):
                self._run_ranking(stage)
            elif isinstance(stage, Recurrence):
                self._run_recurrence(with_order_settled(stage))
        return {tensor.name: result for tensor, result in self._written.items() if tensor.role != "temp"}

    def check_accesses(self) -> None:
        """Raise if an access leaves its tensor, computing no more than the indices and conditions."""
        written = {tensor for tensor in self._body.tensors if tensor.role != "in"}
        for store in self._body.stores:
            steering = [*store.inputs[:-1]]
            for node in nodes.walk(store.value):
                steering += {"load": node.args, "where": node.args[:1], "reduce": node.args[1:2]}.get(node.op, ())
            if written & set(tensors_read(*steering)) or _promises(store.tensor):
                self.run()
                return
        for store in self._body.stores:
            axes = self._axes(store)
            for chunk in _chunks(store, self._counts(store), {}, self._spans_of_a_check(store)):
                self._enter(store, axes, chunk)

    def _spans_of_a_check(self, store: Store) -> set[frozenset[Node]]:
        """The loops along which each of its values varies. An index meets the masks of all that is around it."""
        spans = set()
        for load, steps in (reached for root in store.inputs for reached in self._followed(root)):
            around = *store.loops, *store.guards, *steps
            uneven = [one for one in around if isinstance(one, Loop) and not nodes.is_fixed(one.extent)]
            tests = [*(one for one in around if isinstance(one, Node)), *(one.extent for one in uneven)]
            masked = frozenset(one.var for one in uneven).union(*(test.free for test in tests))
            spans |= {masked | node.free for node in nodes.walk(*load.args, *tests)}
        return spans

    def _counts(self, store: Store) -> dict[Node, int]:
        """The most iterations of each of its loops and sums."""
        loops = store.all_loops
        facts = Facts().within(*loops)
        most = [
            one.extent if nodes.is_fixed(one.extent) else facts.ceiling_of_extent(one.extent) or nodes.ONE
            for one in loops
        ]
        return {loop.var: nodes.evaluate(count, self._sizes) for loop, count in zip(loops, most)}

    @staticmethod
    def _axes(store: Store) -> dict[Node, int]:
        axes = {loop.var: axis for axis, loop in enumerate(store.loops)}
        # Sums that do not nest share an axis, which keeps the rank low.
        for node in find("reduce", *store.inputs):
            inner = [axes[other.args[0]] for other in find("reduce", node.args[2])]
            axes[node.args[0]] = max([len(store.loops) - 1, axes.get(node.args[0], 0) - 1, *inner]) + 1
        return axes

    def _turns(self, store: Store, axes: Mapping[Node, int], steps: Mapping[Loop, torch.Tensor]) -> Iterator[Place]:
        """An update that reads what earlier ones left goes in turns: each element's first visit, then its second."""
        if not (accumulated(store) and not addend(store) and colliding_loops(store)):
            yield self._enter(store, axes, steps)
            return
        place = Place(axes, {})
        for loop in store.loops:
            place = self._open(loop, place, steps.get(loop))
        flat, live = self._elements(store, place)
        elements, order = torch.where(live, flat, -1).flatten().sort(stable=True)
        visits = torch.arange(len(order), device=self._device) - torch.searchsorted(elements, elements)
        turns = torch.empty_like(order).scatter_(0, order, visits * (elements >= 0)).view(flat.shape)
        for turn in range(int(turns.max()) + 1):
            yield self._enter(store, axes, steps, turns == turn)

    def _elements(self, store: Store, place: Place) -> tuple[torch.Tensor, torch.Tensor]:
        """Each point's flat index into the stored tensor, and whether the point is reached."""
        live = functools.reduce(torch.logical_and, place.masks, self._constant(True, "bool").value)
        flat = torch.zeros((), dtype=torch.int64, device=self._device)
        for index, size in zip(self._indices(store.target, place), store.tensor.shape):
            flat = flat * nodes.evaluate(size, self._sizes) + index
        flat, live = torch.broadcast_tensors(flat, live)
        return flat, live

    def _enter(
        self, store: Store, axes: Mapping[Node, int], steps: Mapping[Loop, torch.Tensor], *masks: torch.Tensor
    ) -> Place:
        """Raises if an access leaves its tensor. A guard covers each bound and each later guard that it may enclose."""
        place = Place(axes, {}, masks)
        for loop in store.loops:
            guards = [guard for guard in store.guards if guard.free <= place.variables.keys()]
            masks = (*place.masks, *(self._value(guard, place).value for guard in guards))
            self._check_loads(loop.extent, replace(place, masks=masks))
            place = self._open(loop, place, steps.get(loop))
        for guard in store.guards:
            self._check_loads(guard, place)
            place = place.given(self._value(guard, place).value)
        for index in store.indices:
            self._check_loads(index, place)
        self._check_load(store.target, place, is_read=False)
        self._check_loads(store.value, place)
        return place

    def _run_sorting(self, stage: Sorting) -> None:
        self._run_store(stage.of_keys, None)
        keys, order = self._written[stage.tensor].value.sort(stable=True)
        buckets = torch.arange(nodes.evaluate(stage.capacity, self._sizes) + 1, device=self._device)
        starts = torch.searchsorted(keys, buckets.expand(*keys.shape[:-1], -1).contiguous())
        self._written |= {stage.tensor: Bounded(order), stage.starts: Bounded(starts)}

    def _run_ranking(self, stage: Ranking) -> None:
        every = stage.of_items.tensor
        shape, count = ([nodes.evaluate(size, self._sizes) for size in one.shape] for one in (every, stage.tensor))
        absent = torch.full((*shape[:-1], max(shape[-1], count[-1])), nodes.LOWEST, device=self._device)
        self._written[every] = Bounded(absent[..., : shape[-1]].clone(), torch.zeros(shape).to(absent).double())
        self._run_store(stage.of_items, None)
        items, errors = self._written.pop(every), torch.zeros_like(absent, dtype=torch.float64)
        absent[..., : shape[-1]], errors[..., : shape[-1]] = items.value, items.slack
        best = standings.ranked(Bounded(absent, errors), absent > nodes.LOWEST, len(shape) - 1)
        self._written[stage.tensor] = Bounded(best.value[..., : count[-1]], best.slack[..., : count[-1]])
        self._of_standings.add(stage.tensor)

    def _run_recurrence(self, stage: Recurrence) -> None:
        sums = (node for node in nodes.walk(*stage.inputs) if node.op in ("add", "sub") and node.kind == "float")
        self._regrouped = {node for node in sums if not set(stage.written).isdisjoint(tensors_read(node))}
        self._run_steps(stage.stores, {})
        self._regrouped = set()

    def _run_steps(self, stores: Sequence[Store], steps: Mapping[Loop, torch.Tensor]) -> None:
        """Every point takes each step together, and sits out those beyond its own length."""
        for loop, run in by_ordered_loop(stores, len(steps)):
            if loop is None:
                for store in run:
                    self._run_store(store, None, steps)
                continue
            for step in range(max(self._longest(loop, store, steps) for store in run)):
                self._run_steps(run, {**steps, loop: torch.tensor([step])})

    def _longest(self, loop: Loop, store: Store, steps: Mapping[Loop, torch.Tensor]) -> int:
        around = store.loops[: store.loops.index(loop)]
        guards = tuple(guard for guard in store.guards if guard.free <= {one.var for one in around})
        place = Place(self._axes(store), {})
        for one in around:
            place = self._open(one, place, steps.get(one))
        for guard in guards:
            self._check_loads(guard, place)
            place = place.given(self._value(guard, place).value)
        self._check_loads(loop.extent, place)
        length = self._value(loop.extent, place).value
        return int(torch.where(place.reached(length > 0), length, 0).max())

    def _run_store(
        self, store: Store, sample: Sample | None, given: Mapping[Loop, torch.Tensor] = MappingProxyType({})
    ) -> None:
        """`given` has the step of each ordered loop."""
        if store.by_library:  # cuBLAS rounds its product before it adds it
            rounded = {one: nodes.make("cast", one, payload=store.tensor.dtype) for one in find("reduce", store.value)}
            store = replace(store, value=nodes.substitute(store.value, rounded))
        axes, counts = self._axes(store), self._counts(store)
        # An element that several iterations add to needs them all.
        is_empty = any(counts[loop.var] <= 0 for loop in store.loops)
        sampled = store.loops if sample and not (is_empty or colliding_loops(store)) else ()
        steps = {
            loop: some for loop in sampled if sample and (some := sample(store, loop, counts[loop.var])) is not None
        }
        chosen = {**steps, **given}
        counts |= {loop.var: len(some) for loop, some in chosen.items()}
        spans = {node.free for node in nodes.walk(*store.inputs)} | {frozenset(loop.var for loop in store.loops)}
        chunks = _chunks(store, counts, chosen, spans)
        places = (place for chunk in chunks for place in self._turns(store, axes, chosen | chunk))
        stored = torch.cat([self._store(store, place) for place in places])
        if steps:
            errors = self._written[store.tensor].slack.view(-1)
            known = errors[stored]
            errors.fill_(torch.inf)[stored] = known
        if self._is_standing(store.value):
            self._of_standings.add(store.tensor)
        if promise := _promises(store.tensor):
            self._check_promise(store.tensor, promise, stored)

    def _check_promise(self, tensor: Tensor, promise: Refinement, stored: torch.Tensor) -> None:
        values, limit = self._written[tensor].value.view(-1)[stored], nodes.evaluate(promise.limit, self._sizes)
        high = limit - (promise.kind == "index")
        if len(bad := values[((values < 0) | (values > high)) & (values != (promise.none or 0))]):
            raise BadValueError(f"{tensor.name} is given {int(bad[0])}, and its type takes values from 0 to {high}")

    def _store(self, store: Store, place: Place) -> torch.Tensor:
        """Returns the flat indices that it stored to."""
        target = self._contents(store.tensor)
        if store.tensor not in self._written:
            wide = target.value.to(torch.float64 if store.tensor.dtype.kind == "float" else torch.int64)
            target = Bounded(wide.clone(memory_format=torch.contiguous_format), target.slack.expand(wide.shape).clone())
            self._written[store.tensor] = target
        flat, live = self._elements(store, place)
        flat = torch.masked_select(flat, live)
        if len(flat):
            doubtful = self._doubtful_elements(store, place, live)
            self._put(store, place, flat, live)
            target.slack[doubtful] = torch.inf
        return flat

    def _doubtful_elements(self, store: Store, place: Place, live: torch.Tensor) -> Any:
        """Where a rounding could choose another index, any element along that axis may have been stored."""
        errors = [self._value(index, place).error for index in store.indices]
        doubts = [error > 0 for error in errors if error is not None]
        if not doubts:
            return False
        points = functools.reduce(torch.logical_or, doubts) & live
        indices = zip(self._indices(store.target, place), errors)
        return tuple(at.expand_as(points)[points] if error is None else slice(None) for at, error in indices)

    def _put(self, store: Store, place: Place, flat: torch.Tensor, live: torch.Tensor) -> None:
        target = self._written[store.tensor]

        def at_live_points(node: Node) -> Bounded:
            x = self._value(node, place)
            value, error, mask = torch.broadcast_tensors(x.value, x.slack, live)
            return Bounded(value[mask], error[mask])

        dtype, values, errors = self._dtype(store.tensor.dtype), target.value.view(-1), target.slack.view(-1)
        elements, inverse, visits = flat.unique(return_inverse=True, return_counts=True)
        term = accumulated(store) if len(elements) < len(flat) else None
        if store.value.op == "max" and store.value.args[0] is store.target and len(elements) < len(flat):
            values.scatter_reduce_(0, flat, at_live_points(store.value).value, "amax")  # only passes make these
            return
        if term is None:
            stored = arithmetic.rounded(at_live_points(store.value), dtype)
            last = torch.zeros_like(elements).scatter_reduce(
                0, inverse, torch.arange(len(flat), device=self._device), "amax"
            )
            values[elements], errors[elements] = stored.value[last], stored.slack.expand(len(flat))[last]
            return
        terms = at_live_points(term)
        reach = values[elements].abs().index_add(0, inverse, terms.value.abs()).double()
        values.index_add_(0, flat, terms.value)
        errors.index_add_(0, flat, terms.slack)
        if dtype.kind == "float":  # each visit rounds
            errors[elements] += visits * torch.finfo(dtype.torch).eps * (reach + errors[elements])
        else:
            values[elements] = values[elements].to(dtype.torch).long()


def _promises(tensor: Tensor) -> Refinement | None:
    """What the spec must keep to when it stores."""
    return None if tensor.refinement is None or tensor.refinement.is_sorts else tensor.refinement


def _chunks(
    store: Store, counts: Mapping[Node, int], steps: Mapping[Loop, torch.Tensor], spans: set[frozenset[Node]]
) -> Iterator[dict[Loop, torch.Tensor]]:
    """Runs of the outer loops, so short that no span of loops has many more than _CHUNK_ELEMENTS points."""
    left, runs = dict(counts), {}

    def largest() -> int:
        return max((math.prod(left.get(variable, 1) for variable in span) for span in spans), default=0)

    for loop in store.loops:
        if (before := largest()) <= _CHUNK_ELEMENTS:
            break
        left[loop.var] = 1
        if largest() < before:
            length = left[loop.var] = max(1, _CHUNK_ELEMENTS // max(1, largest()))
            runs[loop] = steps.get(loop, torch.arange(counts[loop.var])).split(length)
        else:
            left[loop.var] = counts[loop.var]
    return (dict(zip(runs, chosen)) for chosen in itertools.product(*runs.values()))
