"""What a team does at one point: reductions and stores, each a pass along a row or a single value."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ...analysis.access import run_along
from ...analysis.teams import Group, as_row, row_length
from ...codegen.function import stand_in
from ...codegen.sweeps import has_inner_loop
from ...ir import nodes
from ...ir.nodes import Node, find, make, rewriter, substitute
from ...ir.program import Loop, Store, Tensor, tensors_read
from .nests import Nest, widened


@dataclass(frozen=True, kw_only=True)
class Step:
    position: Loop | None = None  # that the team sweeps
    groups: tuple[Group, ...] = ()

    @property
    def roots(self) -> list[Node]:
        return [*(group.term for group in self.groups), *([self.position.extent] if self.position else [])]

    @property
    def runs(self) -> list[Node]:
        """The loads that a sweep fetches for a whole round."""
        own = {group.result for group in self.groups}
        return [
            load
            for load in find("load", *self.roots)
            if self.position
            and (run := run_along(load, self.position.var))
            and run.contiguous
            and own.isdisjoint(load.free)
        ]


@dataclass(frozen=True)
class Reducing(Step):
    result: Node
    how: str
    term: Node
    total: Node | None = None  # beside a maximum, online: the sum of exp(term - maximum)

    @property
    def roots(self) -> list[Node]:
        return [self.term, *super().roots]

    @property
    def has_inner_loop(self) -> bool:
        return bool(self.position and has_inner_loop(self.position.var, self.term))

    @property
    def runs(self) -> list[Node]:
        return [] if self.has_inner_loop else super().runs


@dataclass(frozen=True)
class Defining(Step):
    result: Node
    value: Node

    @property
    def roots(self) -> list[Node]:
        return [self.value]


@dataclass(frozen=True)
class Storing(Step):
    """Along a position, or of one element."""

    store: Store
    each: int = 1  # see `Row`

    @property
    def roots(self) -> list[Node]:
        return [*self.store.guards, *self.store.indices, self.store.value, *super().roots]


@dataclass(frozen=True)
class Looping(Step):
    """Any other store. The members take its points in turn."""

    nest: Nest

    @property
    def store(self) -> Store:
        return self.nest.store

    @property
    def roots(self) -> list[Node]:
        extents = [loop.extent for loop in self.nest.serial]
        return [*extents, *self.store.guards, *self.store.indices, self.store.value]


def steps_of(nests: Sequence[Nest], outer: frozenset[Node], width: int, *, sweeps_stores: bool) -> list[Step]:
    builder = _Builder(outer, width, sweeps_stores)
    for nest in nests:
        builder.add(nest)
    return builder.steps


@dataclass
class _Builder:
    outer: frozenset[Node]
    width: int
    sweeps_stores: bool
    steps: list[Step] = field(default_factory=list)
    positions: dict[Node, Loop] = field(default_factory=dict)  # one for each length, so that equal loads are one node
    results: dict[tuple[object, ...], Node] = field(default_factory=dict)
    elements: dict[Node, Node] = field(default_factory=dict)  # what every member knows of single stored elements
    stores: Counter[Tensor] = field(default_factory=Counter)

    def add(self, nest: Nest) -> None:
        rewritten = nest.store.tensor if nest.serial or nest.is_atomic else None
        rewrite = rewriter(lambda node, args: self._shared(node, args, rewritten))
        store = replace(nest.store, loops=(*nest.parallel, *nest.serial)).map(rewrite)
        nest = replace(nest, stores=(store,), serial=store.loops[len(nest.parallel) :])
        known = {load: value for load, value in self.elements.items() if store.tensor not in tensors_read(load)}
        if not store.loops and not store.guards:
            rounded = make("cast", store.value, payload=store.tensor.element)
            self.steps.append(Defining(result := stand_in(rounded, store.tensor.name), rounded))
            self.steps.append(Storing(replace(store, value=result)))
            is_plain = store.tensor not in tensors_read(*store.indices) and not store.tensor.refinement
            known |= {store.target: result} if is_plain else {}
        elif not store.loops:
            self.steps.append(Storing(store))
        else:
            self.steps.append(self._row(nest) or Looping(widened(nest, self.width, is_in_team=True)))
        self.elements = known
        self.stores[store.tensor] += 1

    def _row(self, nest: Nest) -> Storing | None:
        store = replace(nest.store, is_apart=True)
        length = row_length(store, self._uniform(store))
        if not (self.sweeps_stores and length) or nest.serial or nest.is_atomic:
            return None
        row = as_row(store, self._uniform(store), self._position(length, store.loops[-1].var))
        if row is None:
            return None
        groups, same = [], dict[Node, Node]()
        for group in row.groups:
            term = substitute(group.term, same)
            total = make("reduce", row.position.var, nodes.const(group.length), term, payload=group.how)
            same[group.result] = self.results.setdefault(self._identity(total, "group"), stand_in(total, group.how))
            groups.append(replace(group, result=same[group.result], term=term))
        store = row.store.map(lambda node: substitute(node, same))
        return Storing(store, row.stores_each, position=row.position, groups=tuple(groups))

    def _uniform(self, store: Store) -> frozenset[Node]:
        return frozenset().union(*(node.free for node in store.inputs)) - {loop.var for loop in store.loops}

    def _position(self, length: Node, like: Node) -> Loop:
        return self.positions.setdefault(length, Loop(nodes.var(like.payload.name), length))

    def _identity(self, total: Node, *more: object) -> tuple[object, ...]:
        return total, *more, *(self.stores[tensor] for tensor in tensors_read(total))

    def _shared(self, node: Node, args: tuple[Node, ...], rewritten: Tensor | None) -> Node | None:
        if node.op == "load" and node.payload is not rewritten:
            return self.elements.get(make("load", *args, payload=node.payload))
        if node.op != "reduce" or not node.free <= self.outer or rewritten in set(tensors_read(node)):
            return None
        position = self._position(args[1], args[0])
        term = substitute(args[2], {args[0]: position.var})
        total = make("reduce", position.var, position.extent, term, payload=node.payload)
        if (identity := self._identity(total)) not in self.results:
            self.results[identity] = stand_in(total, node.payload)
            self.steps.append(Reducing(self.results[identity], node.payload, term, position=position))
        return self.results[identity]
