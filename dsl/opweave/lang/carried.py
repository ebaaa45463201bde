"""Finds a Python variable that one iteration of a loop leaves for the next, as in `h = a * h + x`.

A loop's body is traced once, so such a variable would start from its first value in every iteration.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

from .trace import Trace, mistake, user_frame
from .values import Value


class CarriedVariables:
    """Made as a loop starts."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._frame, self._lifted = trace, user_frame(), len(trace.lifted)
        names = _read_and_then_assigned(self._frame.f_code, self._frame.f_lasti)
        self._before = {name: self._frame.f_locals[name] for name in names if name in self._frame.f_locals}

    def refuse(self) -> None:
        """As it ends."""
        for name, old in self._before.items():
            new = self._frame.f_locals.get(name)
            if (
                isinstance(new, Value)
                and new is not old
                and any(one is old for one in self._trace.lifted[self._lifted :])
            ):
                raise mistake(
                    f"the Python variable {name} passes from one iteration of this loop to the next, which no kernel "
                    "can see. To add over a loop, use opweave's sum(). For any other running total or recurrence, use "
                    "steps() and keep its state in a temp()"
                )


@lru_cache(1024)
def _read_and_then_assigned(code: CodeType, offset: int) -> list[str]:
    """In the body of the `for` statement whose iterator is being advanced at this offset."""
    instructions = list(dis.get_instructions(code))
    loop = next((one for one in instructions if one.offset == offset and one.opname == "FOR_ITER"), None)
    body = [one for one in instructions if loop and offset < one.offset < loop.argval]
    uses = [use for instruction in body for use in _uses(instruction)]
    first = dict(reversed(uses))
    return [name for name, how in first.items() if how == "LOAD" and (name, "STORE") in uses]


def _uses(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """Some instructions, such as STORE_FAST_LOAD_FAST, use two variables."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return zip(names, re.findall(r"(LOAD|STORE)_(?:FAST|DEREF)", instruction.opname))
