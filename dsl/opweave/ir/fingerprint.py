"""A digest of what bodies compute, without their names, comments or line numbers.

Tuning tables store it, so it must not change between releases for a spec that has not.
"""

import hashlib
import json
from collections.abc import Sequence

from .dtypes import DType, DTypeVariable, Packing
from .nodes import Node, Symbol
from .program import Body, Ranking, Recurrence, Sorting, Store, Tensor


def fingerprint(bodies: Sequence[Body]) -> str:
    numbers: dict[object, int] = {}
    records: list[object] = []

    def number(thing: object) -> object:
        """Each thing is described once, and is known by its place from then on."""
        if isinstance(thing, Packing):
            return [thing.dtype.name, *thing.order]
        if not isinstance(thing, Node | Tensor | Symbol | DTypeVariable):
            return [thing.name if isinstance(thing, DType) else thing]
        if thing not in numbers:
            records.append(described(thing))
            numbers[thing] = len(records)
        return numbers[thing]

    def described(thing: Node | Tensor | Symbol | DTypeVariable) -> object:
        if isinstance(thing, Node):
            return [thing.op, thing.kind, number(thing.payload), *map(number, thing.args)]
        if isinstance(thing, Tensor):
            promise = thing.refinement and [
                thing.refinement.kind,
                thing.refinement.has_none,
                number(thing.refinement.limit),
                *["unique"] * thing.refinement.is_unique,
                *[thing.refinement.none] * bool(thing.refinement.far_none),
            ]
            return [thing.role, number(thing.dtype), promise, *map(number, thing.shape)]
        if isinstance(thing, Symbol):
            return "ordered" if thing.is_ordered else thing.runtime
        return [dtype.name for dtype in thing.choices]

    for body in bodies:
        records.append(["body", *map(number, body.tensors)])
        for stage in (one for own in body.stages for one in (own.stores if isinstance(own, Recurrence) else [own])):
            shape = [stage.by_library, *(number(loop.var) for loop in stage.loops)] if isinstance(stage, Store) else []
            shape += [number(loop.var) for loop in stage.loops] if isinstance(stage, Sorting | Ranking) else []
            records.append(["stage", shape, number(stage.tensor), *map(number, stage.inputs)])
    return hashlib.sha256(json.dumps(records).encode()).hexdigest()[:16]
