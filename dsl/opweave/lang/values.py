"""The symbolic numbers that a spec computes with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ..analysis.bounds import Facts
from ..ir import nodes
from ..ir.nodes import Node, make
from ..ir.program import Line, Loop, Stage
from ..ir.text import text
from .trace import active, here, mistake

_INTEGER_ONLY = {"floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


class Read(NamedTuple):
    """A load from a tensor that the spec writes."""

    load: Node
    version: int  # the stores to its tensor so far
    line: Line
    loops: tuple[Loop, ...]  # those that were open


class Origin(NamedTuple):
    """Where Python worked out a value, if all that it read was still there."""

    after: Stage | None
    loops: tuple[Loop, ...]
    guards: tuple[Node, ...]


def _binary(op: str, swapped: bool = False) -> Callable[[Value, Any], Value]:
    return lambda self, other: apply(op, other, self) if swapped else apply(op, self, other)


class Value:
    """A number that is known only when the op runs."""

    def __init__(self, node: Node, reads: frozenset[Read] = frozenset()) -> None:
        self._node, self._reads = node, reads
        self._operands: tuple[Value, ...] = ()
        self._origin: Origin | None = None  # of a value that reads what the spec writes
        self._copy: Node | None = None  # the load of a temp that keeps it
        if trace := active.get():
            trace.count(node)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", True)
    __rshift__, __rrshift__ = _binary("shr"), _binary("shr", True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", True)
    __le__, __ge__ = _binary("le"), _binary("le", True)

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return apply("ne", self, other)

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return derive(make("not", self._node), self) if self._node.kind == "bool" else apply("xor", self, -1)

    def __pow__(self, exponent: Number) -> Value:
        return _power(self, exponent)

    def __rpow__(self, base: Number) -> Value:
        return _power(lift(base), self)

    def __bool__(self) -> NoReturn:
        raise mistake(
            f"Python's if, and, or, not, min and max cannot see {text(self._node)}, which is known only when the op "
            "runs. Use when(), where(), &, |, ~, minimum() or maximum(), or make the argument Static"
        )

    def __index__(self) -> NoReturn:
        raise mistake(f"{text(self._node)} is not a Python int. Loop over it with span(), not range()")

    def __float__(self) -> NoReturn:
        raise mistake(f"{text(self._node)} is not a Python float. Use opweave's maths functions, not math's")

    def __repr__(self) -> str:
        return text(self._node)


class Sentinel(Value):
    """An element of an index whose `none` is not -1. Indices and tests use `load`, which the prover knows."""

    def __init__(self, load: Value, none: int) -> None:
        super().__init__(make("where", make("lt", load._node, nodes.ZERO), nodes.const(none), load._node), load._reads)
        self.load, self.none, self._operands, self._origin = load, none, (load,), load._origin


def _on_the_load(op: str, values: list[Value]) -> list[Value]:
    """The operands of a comparison of a sentinel with a constant, as those of one with -1 for its `none`."""
    at = next((at for at, value in enumerate(values) if isinstance(value, Sentinel)), 0)
    index, bound = values[at], values[at - 1]._node
    if not (op in nodes.COMPARISONS and isinstance(index, Sentinel) and bound.op == "const"):
        return values

    def answer(element: int, other: int) -> bool:
        return bool(nodes.INTEGER_OPS[op](*(element, other)[:: -1 if at else 1]))

    for other in (bound.payload, -1) if bound.payload < 0 else (bound.payload,):
        if answer(-1, other) == answer(index.none, bound.payload):
            return [index.load, lift(other)][:: -1 if at else 1]
    return values


class Size(Value):
    """A symbolic size. Kernels are specialized on its value unless `runtime` is set.

    The command line uses `example` where it is given no value. Kernels are chosen for the `usual` value of a run-time
    size, unless it counts their rows.
    """

    def __init__(self, *, runtime: bool = False, example: int = 64, usual: int | None = None) -> None:
        super().__init__(nodes.size(nodes.Symbol(runtime=runtime, example=example, usual=hint(usual))))


def hint(usual: int | None) -> int | None:
    if usual is not None and not (type(usual) is int and usual > 0):
        raise mistake(f"usual takes a positive Python int, not {usual!r}")
    return usual


Number = Value | bool | int | float


def lift(value: object) -> Value:
    if trace := active.get():
        trace.lifted.append(value)
    if isinstance(value, bool | int | float):
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise mistake(f"{value} does not fit 64 bits")
        return Value(nodes.const(value))
    if not isinstance(value, Value):
        hint = "; index a tensor to get one" if hasattr(value, "shape") else ""
        raise mistake(f"expected a number, got {value!r}{hint}")
    if trace and nodes.is_data_free(value._node) and value._node not in trace.sizes_used:
        trace.sizes_used[value._node] = here()
    return value


def derive(node: Node, *sources: Value) -> Value:
    value = Value(node, frozenset().union(*(source._reads for source in sources)))
    value._operands = sources
    note_origin(value)
    return value


def note_origin(value: Value) -> None:
    if value._reads and (trace := active.get()) and not any(trace.is_stale(*read[:2]) for read in value._reads):
        value._origin = Origin(trace.stages[-1] if trace.stages else None, tuple(trace.loops), tuple(trace.guards))


def convert(node: Node, kind: str) -> Node:
    """Widen bool to int to float."""
    if node.kind == "bool" and kind != "bool":
        node = make("int", node)
    return make("float", node) if node.kind == "int" and kind == "float" else node


def common_kind(*values: Value) -> str:
    return max((value._node.kind for value in values), key=["bool", "int", "float"].index)


def apply(op: str, *operands: object) -> Value:
    values = _on_the_load(op, [lift(operand) for operand in operands])
    kind = common_kind(*values)
    if op in _INTEGER_ONLY and kind == "float":
        raise mistake(f"{_INTEGER_ONLY[op]} takes integers, not floats. Put comparisons in brackets: (a < b) & (c < d)")
    if op == "div" or op in nodes.MATH:
        kind = "float"
    elif kind == "bool" and op not in ("and", "or", "xor"):
        kind = "int"
    return derive(make(op, *(convert(value._node, kind) for value in values)), *values)


def _power(base: Value, exponent: Number) -> Value:
    """An integer where both are, and the exponent cannot be negative."""
    is_whole = isinstance(exponent, int) or (isinstance(exponent, float) and exponent.is_integer())
    if is_whole and not isinstance(exponent, Value):
        base = _as_float(base) if isinstance(exponent, float) else base
        return _multiplied(base, int(exponent)) if exponent >= 0 else 1 / _multiplied(_as_float(base), -int(exponent))
    if not isinstance(exponent, Value) and abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", base)
    exponent, trace = lift(exponent), active.get()
    is_natural = (trace.facts if trace else Facts()).proves(make("le", nodes.ZERO, convert(exponent._node, "int")))
    return apply("pow", base if is_natural else _as_float(base), exponent)


def _as_float(value: Value) -> Value:
    return derive(convert(lift(value)._node, "float"), value)


def _multiplied(base: Value, count: int) -> Value:
    if count < 2:
        return base if count else Value(convert(nodes.ONE, base._node.kind))
    square = _multiplied(base * base, count // 2)
    return square * base if count % 2 else square


def condition(value: object) -> Value:
    lifted = lift(value)
    if lifted._node.kind != "bool":
        raise mistake(f"{lifted!r} is a number, not a condition. Compare it, as in {lifted!r} != 0")
    return lifted


def integer(value: object, what: str) -> Value:
    lifted = lift(value)
    if lifted._node.kind == "float":
        raise mistake(f"{what} must be an integer, and {lifted!r} is a float")
    return derive(convert(lifted._node, "int"), lifted)
