"""The state of one run of a spec with symbolic values."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from ..analysis.bounds import Facts
from ..errors import SpecError
from ..ir.dtypes import DType, DTypeVariable
from ..ir.nodes import ZERO, Node, make
from ..ir.program import Line, Loop, Requirement, Stage, Store, Tensor

if TYPE_CHECKING:
    from .spec import Spec
    from .values import Value

MOST_OPERATIONS = 20_000
MOST_STORES = 128
MOST_DEPTH = 100

_LANGUAGE_FOLDER = str(Path(__file__).parent)
_CALLERS = ("contextlib", "opweave.runtime.op")  # that a `when` and a call of another op go through


def user_frame() -> FrameType:
    """The innermost frame outside the language itself."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LANGUAGE_FOLDER) or frame.f_globals.get("__name__") in _CALLERS
    ):
        frame = frame.f_back
    return frame


def here() -> Line:
    frame = user_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


def mistake(message: str) -> SpecError:
    return here().error(message)


@dataclass
class Trace:
    tensors: list[Tensor] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    as_written: list[Store] = field(default_factory=list)  # the stores whose `+=` has become a sum
    requirements: list[Requirement] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    guards: list[Node] = field(default_factory=list)
    opened_at: dict[Node, Line] = field(default_factory=dict)  # of each loop variable
    held: list[Value] = field(default_factory=list)  # the bounds and conditions of the open loops and guards
    made_at: dict[Tensor, Line] = field(default_factory=dict)
    writes: dict[Tensor, list[Line]] = field(default_factory=dict)
    sizes_used: dict[Node, Line] = field(default_factory=dict)
    library_sums: set[Node] = field(default_factory=set)
    kinds: dict[DTypeVariable, DTypeVariable] = field(default_factory=dict)  # of the variables that the call gives
    read_ahead: list[tuple[Tensor, Line, Loop]] = field(default_factory=list)  # of an ordered loop that uses the value
    read_unstored: list[tuple[Tensor, Line]] = field(default_factory=list)  # a later line of a loop may store to it
    segments: set[Tensor] = field(default_factory=set)  # that `ragged` has read
    rankings: dict[tuple[object, ...], Tensor] = field(default_factory=dict)
    calls: dict[Spec, Line] = field(default_factory=dict)  # of other ops
    lifted: list[object] = field(default_factory=list)  # every operand so far, as Python gave it
    left_early: Line | None = None  # a loop that `break` or `return` cut short
    operations: int = 0

    @property
    def facts(self) -> Facts:
        return Facts().within(*self.loops).given(self.guards)

    @property
    def is_dead(self) -> bool:
        """Whether these static arguments leave the current code nothing to run, so that anything holds of it."""
        never = [make("le", loop.extent, ZERO) for loop in self.loops] + [make("not", guard) for guard in self.guards]
        return any(map(Facts().within(*self.loops).proves, never))

    def is_stale(self, load: Node, version: int) -> bool:
        return len(self.writes.get(load.payload, ())) > version

    def choose_kind(self, variable: DTypeVariable, kind: str) -> DTypeVariable:
        return self.kinds.setdefault(variable, variable.of_kind(kind))

    def known(self, dtype: DType | DTypeVariable) -> DType | DTypeVariable:
        """A variable of both floats and integers stands for those of the kind that the call has."""
        return self.kinds.get(dtype, dtype) if isinstance(dtype, DTypeVariable) else dtype

    def count(self, node: Node) -> None:
        self.operations += 1
        if self.operations > MOST_OPERATIONS or len(self.stages) > MOST_STORES or node.depth > MOST_DEPTH:
            raise mistake(
                f"the spec is too large: the limits are {MOST_OPERATIONS} operations, {MOST_STORES} stores and "
                f"expressions {MOST_DEPTH} deep. A Python loop is unrolled; use span() or sum() instead"
            )

    def check_scope(self, *nodes: Node) -> None:
        open_variables = {loop.var for loop in self.loops}
        for node in nodes:
            for variable in node.free - open_variables:
                raise mistake(
                    f"a value from the loop at line {self.opened_at[variable].number} is used outside it. "
                    "To add over a loop, use opweave's sum(), not Python's or a running total. "
                    "For any other recurrence, use steps() and keep its state in a temp()"
                )


active: ContextVar[Trace | None] = ContextVar("opweave_trace", default=None)


def current() -> Trace:
    trace = active.get()
    if trace is None:
        raise mistake("this works only inside a function under @op")
    return trace
