"""What a pass needs to replace a body's stores, and to put new stages ahead of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ..analysis.bounds import Facts
from ..analysis.specialize import contiguous_layout
from ..ir import nodes
from ..ir.dtypes import F32, I64, DType
from ..ir.nodes import ZERO, Node, make, substitute
from ..ir.program import Body, Loop, Stage, Store, Tensor


@dataclass
class Editor:
    tensors: list[Tensor]
    stages: list[Stage] = field(default_factory=list)

    def temp(self, name: str, dtype: DType, shape: Sequence[Node]) -> Tensor:
        while any(tensor.name == name for tensor in self.tensors):
            name += "2"
        self.tensors.append(tensor := Tensor(name, dtype, tuple(shape), "temp"))
        tensor.layout = contiguous_layout(tensor)
        return tensor

    def add(self, store: Store) -> None:
        """With loop variables of its own, since stores that share loops promise to meet only within one iteration."""
        own = {loop.var: nodes.var(loop.var.payload.name) for loop in store.loops}
        store = store.map(lambda node: substitute(node, own))
        self.stages.append(replace(store, loops=tuple(Loop(own[loop.var], loop.extent) for loop in store.loops)))

    def stored(
        self,
        ahead_of: Store,
        name: str,
        loops: Sequence[Loop],
        value: Node,
        dtype: DType | None = None,
    ) -> Node:
        """Adds a stage that stores `value` for each point of `loops`, and gives the load of it.

        Each loop must have a ceiling. Without a `dtype`, the value keeps all its bits.
        """
        shape = [size for size in box_of(loops) if size]
        store = over(ahead_of, loops, value, self.temp(name, dtype or widest(value), shape))
        self.add(store)
        return store.target


def over(like: Store, loops: Sequence[Loop], value: Node, tensor: Tensor, guards: Sequence[Node] = ()) -> Store:
    """The store of a value into a tensor that has an axis for each loop."""
    indices = tuple(loop.var for loop in loops)
    return Store(tuple(loops), tuple(guards), tensor, indices, value, like.line, number=like.number)


def widest(value: Node) -> DType:
    return F32 if value.kind == "float" else I64


def box_of(loops: Sequence[Loop]) -> list[Node | None]:
    """Each loop's ceiling, if it has one."""
    facts = Facts().within(*loops)
    ceilings = [loop.extent if nodes.is_fixed(loop.extent) else facts.ceiling_of_extent(loop.extent) for loop in loops]
    return [size and (size if Facts().proves(make("le", ZERO, size)) else make("max", size, ZERO)) for size in ceilings]


def each_store(body: Body, rewrite: Callable[[Store, Editor], Store]) -> Body:
    """`rewrite` gives what takes a store's place, after any stages that it adds."""
    editor = Editor(list(body.tensors))
    for stage in body.stages:
        rewritten = rewrite(stage, editor) if isinstance(stage, Store) and not stage.by_library else stage
        editor.stages.append(rewritten)
    return replace(body, tensors=tuple(editor.tensors), stages=tuple(editor.stages))
