"""What a spec takes from outside itself. It is traced again for new static arguments, and must stay the same spec."""

from __future__ import annotations

import builtins
import dis
import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_PURE = ("builtins", "math", "functools", "_functools", "itertools", "_operator")
Read = Callable[[], Any]
Write = Callable[[Any], None]


class Captured:
    """A copy of a function whose globals and closure keep their values, as do those of its package's helpers."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.may_change = False  # it also reaches something, such as a dict, that others can change
        self._package = _package_of(function)
        self._copies: dict[FunctionType, FunctionType] = {}
        self._unbound: list[tuple[Read, Write]] = []
        self._function: Callable[..., Any] = self._kept(function)

    @property
    def function(self) -> Callable[..., Any]:
        """A name that had no value yet, such as a helper further down the file, gets its own now."""
        unbound, self._unbound = self._unbound, []
        for read, write in unbound:
            self._bind(read, write)
        return self._function

    def _kept(self, value: Any) -> Any:
        if _is_constant(value):
            return value
        if isinstance(value, FunctionType) and _package_of(value) == self._package and _only_reads(value.__code__):
            return self._copies.get(value) or self._copied(value)
        self.may_change = True
        return value

    def _copied(self, function: FunctionType) -> FunctionType:
        # What the interpreter and tracebacks look up, such as __builtins__ and __name__, goes along.
        scope = {name: value for name, value in function.__globals__.items() if name.startswith("__")}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = self._copies[function] = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
        self.may_change |= bool(vars(function) or function.__kwdefaults__) or not _is_constant(function.__defaults__)
        visible = ChainMap(function.__globals__, vars(builtins))
        for name in {step.argval for step in _steps(function.__code__) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}:
            self._bind(partial(visible.__getitem__, name), partial(scope.__setitem__, name))
        for own, cell in zip(cells, function.__closure__ or ()):
            self._bind(partial(getattr, cell, "cell_contents"), partial(setattr, own, "cell_contents"))
        return copy

    def _bind(self, read: Read, write: Write) -> None:
        try:
            value = read()
        except (KeyError, ValueError):
            self._unbound.append((read, write))
        else:
            write(self._kept(value))


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _steps(inner) if isinstance(inner, CodeType) else ()


def _only_reads(code: CodeType) -> bool:
    """A copy would keep its assignments to itself, and would have only the globals that its code names."""
    return not any(
        step.opname == "STORE_GLOBAL"
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        or (step.opname == "LOAD_GLOBAL" and step.argval in ("globals", "eval", "exec"))
        for step in _steps(code)
    )


def _package_of(function: Callable[..., Any]) -> str:
    return str(function.__module__).partition(".")[0]


def _is_ours(module: object) -> bool:
    """The language's own modules. A built-in spec is treated as any other."""
    return module == _PACKAGE or str(module).startswith((f"{_PACKAGE}.lang.", f"{_PACKAGE}.ir."))


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    if isinstance(value, ModuleType):
        return value is math or _is_ours(value.__name__)
    if isinstance(value, BuiltinFunctionType | type) and value.__module__ in _PURE:
        return True
    return isinstance(value, bool | int | float | str | range | None) or _is_ours(getattr(value, "__module__", None))
