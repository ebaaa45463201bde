"""A pattern is a store in the terms that a schedule needs. Schedules match patterns, and never a spec's syntax."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.dtypes import DType
from ..ir.nodes import Node, mul
from ..ir.program import Loop, Store
from .bounds import Facts


class NoMatch(Exception):
    """Why a stage does not have the pattern that was asked for, or a schedule does not fit that."""


@dataclass(frozen=True, eq=False)
class Product:
    """The axes and operands that contractions and chains share: sums over `depth` of `left` times `right`."""

    batch: tuple[Loop, ...]  # the loops that no tile spans
    column: Loop
    depth: Loop
    left: Node
    right: Node
    dtype: DType  # f16, bf16 or f32, which holds the operands exactly
    result: Node  # stands for the last sum in `store`
    store: Store  # its guards include the checks for bad values
    facts: Facts

    @property
    def batch_count(self) -> Node:
        return mul(*(loop.extent for loop in self.batch))

    @property
    def tile_vars(self) -> frozenset[Node]:
        return frozenset(loop.var for loop in self.batch)
