"""Tensors, and the stages that make up an op's body."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Literal

from ..errors import SpecError
from .dtypes import I32, I64, DType, DTypeVariable
from .nodes import ONE, ZERO, Node, Symbol, find, make, walk


@dataclass(frozen=True)
class Line:
    """A place in the user's source."""

    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f'  File "{self.file}", line {self.number}\n    {self.text}'

    def error(self, message: str) -> SpecError:
        return SpecError(f"{message}\n{self}")


@dataclass(frozen=True)
class Refinement:
    """What the values of an integer tensor promise."""

    kind: Literal["index", "extent", "lengths", "offsets"]
    limit: Node
    none: int | None = None  # a negative value that is allowed too. A load gives -1 for it
    is_unique: bool = False  # no other value repeats
    usual: int | None = None  # a hint for cost models
    is_sorts: bool = False  # a sort has made the values, so no kernel checks them

    @property
    def has_none(self) -> bool:
        return self.none is not None

    @property
    def lowest(self) -> int:
        """Of the run of values that it allows, which a sentinel of -1 extends."""
        return -1 if self.none == -1 else 0

    @property
    def far_none(self) -> int | None:
        """A sentinel outside that run."""
        return None if self.none == -1 else self.none


@dataclass(frozen=True)
class Layout:
    """What a kernel may assume of a tensor's strides; their values come at run time."""

    unit_axis: int | None = None  # the axis whose stride is 1
    alignment: int = 1  # in elements, of the base and of every other stride
    nested: tuple[int, ...] = ()  # the axes whose stride is that of the next axis times its size


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: DType | DTypeVariable
    shape: tuple[Node, ...]
    role: Literal["in", "inout", "out", "temp"]
    refinement: Refinement | None = None
    is_frozen: bool = False  # no kernel just ahead of a call writes it
    # The rest is known once the op is specialized.
    layout: Layout = Layout()
    parts: tuple[int, ...] | None = None  # a tuple of tensors, with these widths along `split_axis`
    split_axis: int = 0
    plan_capacity: Node | None = None  # an index that came as a plan
    merged_from: tuple[Tensor, int] | None = None  # that tensor, with this axis and the next as one

    @property
    def given_shape(self) -> tuple[Node, ...]:
        """As the caller sees it."""
        return self.merged_from[0].given_shape if self.merged_from else self.shape

    def strides(self, given: Sequence[int]) -> tuple[int, ...]:
        """From those of the axes that the caller sees."""
        if self.merged_from is None:
            return tuple(given)
        source, axis = self.merged_from
        strides = source.strides(given)
        return *strides[:axis], *strides[axis + 1 :]

    @property
    def element(self) -> DType:
        assert isinstance(self.dtype, DType), "the op is not specialized"
        return self.dtype

    @property
    def is_offsets(self) -> bool:
        return self.refinement is not None and self.refinement.kind == "offsets"

    @property
    def segment_count(self) -> Node:
        return make("sub", self.shape[0], ONE) if self.is_offsets else self.shape[0]


@dataclass(frozen=True)
class Loop:
    """`var` takes every value in [0, extent), in no order unless it says so."""

    var: Node
    extent: Node

    @property
    def is_ordered(self) -> bool:
        return bool(self.var.payload.is_ordered)


@dataclass(frozen=True)
class Store:
    """One stage: `tensor[indices] = value` at every point of `loops` where the guards hold."""

    loops: tuple[Loop, ...]
    guards: tuple[Node, ...]
    tensor: Tensor
    indices: tuple[Node, ...]
    value: Node
    line: Line
    by_library: bool = False  # the spec lets cuBLAS take this product
    is_apart: bool = False  # a pass has made sure that no two iterations store different values to one element
    number: int = 0  # by which tuning tables know it; see `transforms/pipeline.py`

    @property
    def target(self) -> Node:
        return make("load", *self.indices, payload=self.tensor)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*(loop.extent for loop in self.loops), *self.guards, *self.indices, self.value)

    @property
    def written(self) -> tuple[Tensor, ...]:
        return (self.tensor,)

    @property
    def stores(self) -> tuple[Store, ...]:
        return (self,)

    @property
    def ordered_loops(self) -> tuple[Loop, ...]:
        return tuple(loop for loop in self.loops if loop.is_ordered)

    @cached_property
    def loads(self) -> list[Node]:
        return find("load", *self.inputs)

    @cached_property
    def all_loops(self) -> tuple[Loop, ...]:
        """Its own loops, then those of its reductions."""
        return (*self.loops, *(Loop(*node.args[:2]) for node in find("reduce", *self.inputs)))

    def map(self, rewrite: Callable[[Node], Node]) -> Store:
        return replace(
            self,
            loops=tuple(Loop(loop.var, rewrite(loop.extent)) for loop in self.loops),
            guards=tuple(map(rewrite, self.guards)),
            indices=tuple(map(rewrite, self.indices)),
            value=rewrite(self.value),
        )


@dataclass(frozen=True)
class Grouping:
    """A stage that sorts the rows of `loop` by `key` into `tensor`, in the layout of `ir/groups.py`."""

    loop: Loop
    key: Node
    slots: Node
    capacity: Node
    tensor: Tensor
    line: Line

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.loop.extent, self.key, self.slots, self.capacity

    @property
    def written(self) -> tuple[Tensor, ...]:
        return (self.tensor,)

    @property
    def stores(self) -> tuple[Store, ...]:
        return ()

    def map(self, rewrite: Callable[[Node], Node]) -> Grouping:
        extent, key, slots, capacity = map(rewrite, self.inputs)
        return replace(self, loop=Loop(self.loop.var, extent), key=key, slots=slots, capacity=capacity)


@dataclass(frozen=True)
class Sorting:
    """A stage that sorts the last loop's items by `key`, stably, at each point of the other loops.

    A key is in [0, capacity], where the last means no bucket. `starts` has the first place of each key in `tensor`.
    """

    loops: tuple[Loop, ...]
    key: Node
    capacity: Node
    tensor: Tensor
    starts: Tensor
    line: Line

    @staticmethod
    def of(loops: tuple[Loop, ...], key: Node, capacity: Node, name: str, line: Line) -> Sorting:
        """With new tensors, and with any key that is outside the capacity in no bucket."""
        *batch, count = (loop.extent for loop in loops)
        order = Tensor(f"order{name}", I32, (*batch, count), "temp", Refinement("index", count, is_sorts=True))
        places = Refinement("extent", count, is_sorts=True)
        starts = Tensor(f"starts{name}", I32, (*batch, make("add", capacity, ONE)), "temp", places)
        inside = make("and", make("le", ZERO, key), make("lt", key, capacity))
        return Sorting(loops, make("where", inside, key, capacity), capacity, order, starts, line)

    @property
    def of_keys(self) -> Store:
        """What it computes before it sorts."""
        return Store(self.loops, (), self.tensor, tuple(loop.var for loop in self.loops), self.key, self.line)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return *(loop.extent for loop in self.loops), self.key, self.capacity

    @property
    def written(self) -> tuple[Tensor, ...]:
        return self.tensor, self.starts

    @property
    def stores(self) -> tuple[Store, ...]:
        return (self.of_keys,)

    def map(self, rewrite: Callable[[Node], Node]) -> Sorting:
        loops = tuple(Loop(loop.var, rewrite(loop.extent)) for loop in self.loops)
        return replace(self, loops=loops, key=rewrite(self.key), capacity=rewrite(self.capacity))


@dataclass(frozen=True)
class Ranking:
    """A stage that stores the highest standings of the last loop's items, the best first, for each point of the others.

    The last axis of `tensor` says how many. See `ir/standings.py`.
    """

    loops: tuple[Loop, ...]
    standing: Node
    most_items: Node
    tensor: Tensor
    line: Line
    number: int = 0

    @cached_property
    def of_items(self) -> Store:
        """What it computes before it selects, as if a tensor held that."""
        every = Tensor(self.tensor.name, I64, (*self.tensor.shape[:-1], self.most_items), "temp")
        return Store(self.loops, (), every, tuple(loop.var for loop in self.loops), self.standing, self.line)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return *(loop.extent for loop in self.loops), self.standing, self.most_items

    @property
    def written(self) -> tuple[Tensor, ...]:
        return (self.tensor,)

    @property
    def stores(self) -> tuple[Store, ...]:
        return (self.of_items,)

    def map(self, rewrite: Callable[[Node], Node]) -> Ranking:
        loops = tuple(Loop(loop.var, rewrite(loop.extent)) for loop in self.loops)
        return replace(self, loops=loops, standing=rewrite(self.standing), most_items=rewrite(self.most_items))


@dataclass(frozen=True)
class Recurrence:
    """A stage of the stores in an ordered loop, and of any that a pass has joined to them.

    Consecutive stores that share an ordered loop take each of its steps together, as they would in Python.
    """

    stores: tuple[Store, ...]
    number: int = 0

    @property
    def line(self) -> Line:
        return next(store.line for store in self.stores if store.ordered_loops)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(node for store in self.stores for node in store.inputs)

    @property
    def written(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(store.tensor for store in self.stores))

    def map(self, rewrite: Callable[[Node], Node]) -> Recurrence:
        return replace(self, stores=tuple(store.map(rewrite) for store in self.stores))


Numbered = Store | Ranking | Recurrence  # the stages that a tuning table may have a config for
Stage = Numbered | Grouping | Sorting


def by_ordered_loop(stores: Sequence[Store], depth: int = 0) -> Iterator[tuple[Loop | None, tuple[Store, ...]]]:
    """Runs of stores, each with the ordered loop that it has inside the first `depth` ones, if any."""
    for loop, run in groupby(stores, lambda store: next(iter(store.ordered_loops[depth:]), None)):
        yield loop, tuple(run)


def written_by(stages: Iterable[Stage]) -> set[Tensor]:
    return {tensor for stage in stages for tensor in stage.written}


def touched(stage: Stage) -> set[Tensor]:
    return {*stage.written, *tensors_read(*stage.inputs)}


def with_tensors(stage: Stage, tensors: Mapping[Tensor, Tensor]) -> Stage:
    """It writes these tensors in the place of its own."""
    if isinstance(stage, Recurrence):
        return replace(stage, stores=tuple(replace(one, tensor=tensors[one.tensor]) for one in stage.stores))
    stage = replace(stage, starts=tensors[stage.starts]) if isinstance(stage, Sorting) else stage
    return replace(stage, tensor=tensors[stage.tensor])


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes that a call must meet."""

    condition: Node
    line: Line
    reason: str = ""  # where the line does not show it


@dataclass(frozen=True)
class Body:
    """Stages run in order, each to its end."""

    tensors: tuple[Tensor, ...]
    scalars: tuple[Node, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Tensor, ...]
    requirements: tuple[Requirement, ...] = ()

    @property
    def stores(self) -> list[Store]:
        """With those in ordered loops, and those that stand for what is sorted or ranked."""
        return [store for stage in self.stages for store in stage.stores]


def tensors_read(*roots: Node) -> Iterator[Tensor]:
    return (node.payload for node in walk(*roots) if isinstance(node.payload, Tensor))


def sizes_in(*roots: Node) -> list[Symbol]:
    return [node.payload for node in walk(*roots) if node.op == "size"]
