"""What a spec takes from outside itself. It is traced again for new static arguments, and must stay the same spec."""

from __future__ import annotations

import dis
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]


class Captured:
    """A copy of a function whose globals and closure keep their present values, as do those of its helpers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.may_change = False  # it also reaches objects, such as a dict, that others can change
        self._copies: dict[FunctionType, FunctionType] = {}
        self._unbound: list[Callable[[], None]] = []
        self._function: Callable[..., Any] = self._kept(function)

    @property
    def function(self) -> Callable[..., Any]:
        """A name that had no value yet, such as a helper further down the file, gets its own now."""
        unbound, self._unbound = self._unbound, []
        for bind in unbound:
            bind()
        return self._function

    def _kept(self, value: Any) -> Any:
        if isinstance(value, FunctionType) and not _is_ours(value.__globals__.get("__name__")):
            return self._copies.get(value) or self._copied(value)
        self.may_change |= not _is_constant(value)
        return value

    def _copied(self, function: FunctionType) -> FunctionType:
        # Whatever the interpreter and tracebacks look up, such as __builtins__ and __name__, goes along.
        scope = {name: value for name, value in function.__globals__.items() if name.startswith("__")}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = self._copies[function] = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        self.may_change |= bool(vars(function)) or not _is_constant(function.__defaults__)
        for name in set(_names(function.__code__)) - scope.keys():
            self._bind(
                lambda name=name: function.__globals__[name], lambda value, name=name: scope.update({name: value})
            )
        for own, cell in zip(cells, function.__closure__ or ()):
            self._bind(
                lambda cell=cell: cell.cell_contents, lambda value, own=own: setattr(own, "cell_contents", value)
            )
        return copy

    def _bind(self, read: Callable[..., Any], write: Callable[..., None]) -> None:
        with suppress(KeyError, ValueError):
            return write(self._kept(read()))
        self._unbound.append(lambda: self._bind(read, write))


def _names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _is_ours(module: object) -> bool:
    """The language's own modules. A built-in spec is treated as any other."""
    return module == _PACKAGE or str(module).startswith((f"{_PACKAGE}.lang.", f"{_PACKAGE}.ir."))


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    if isinstance(value, ModuleType):
        return value is math or _is_ours(value.__name__)
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ in ("math", "builtins", "_operator", "_functools")
    return isinstance(value, bool | int | float | str | range | None) or _is_ours(getattr(value, "__module__", None))
