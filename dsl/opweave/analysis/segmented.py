"""Rows that lie in segments, as the tokens of packed sequences do. A tile takes rows of only one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import nodes
from ..ir.nodes import ZERO, find, flatten, make, substitute
from ..ir.program import Loop, Store, Tensor


@dataclass(frozen=True)
class Segments:
    tensor: Tensor  # of lengths or offsets
    loop: Loop  # whose variable stands for a position's segment
    positions: Loop

    @property
    def loops(self) -> tuple[Loop, Loop]:
        return self.loop, self.positions


def with_segment_loop(store: Store) -> tuple[Store, Segments] | None:
    """The store with a variable for the segment of its `ragged` loop, so that what depends on that alone shows.

    Only the iterations whose position lies in that segment are the spec's.
    """
    found = [node for node in find("segment", *store.inputs) if isinstance(node.payload, Tensor)]
    if len(found) != 1:
        return None
    segment, tensor = found[0], found[0].payload
    if (positions := Loop(segment.args[0], tensor.refinement.limit)) not in store.loops:
        return None
    if not any(make("le", ZERO, segment) in flatten(guard, "and") for guard in store.guards):
        return None
    loop = Loop(nodes.var("segment"), tensor.segment_count)
    named = store.map(lambda node: substitute(node, {segment: loop.var}))
    return replace(named, loops=(loop, *named.loops)), Segments(tensor, loop, positions)
