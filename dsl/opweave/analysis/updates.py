"""Updates of a state that compose, so that a scan may group them in any way: `h = a * h + x`, a sum, a maximum."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache

from ..ir.dtypes import DType
from ..ir.nodes import FALSE, ONE, TRUE, ZERO, Node, const, make, neutral, walk
from .bounds import Facts


@dataclass(frozen=True)
class Update:
    """The next state is `how(scale * state, term)` where `keeps` holds, and `term` elsewhere."""

    how: str
    keeps: Node
    scale: Node
    term: Node
    is_composed: bool = field(default=False, kw_only=True)  # of many steps

    @property
    def scales(self) -> bool:
        return not (self.scale.op == "const" and self.scale.payload == 1)

    @property
    def resets(self) -> bool:
        return self.keeps is not TRUE

    def applied_to(self, state: Node) -> Node:
        """For the update of many steps. Its scale may have overflowed, which a state of zero must survive."""
        is_zero = make("eq", state, of_kind(ZERO, state))
        scaled = make("where", is_zero, state, make("mul", self.scale, state)) if self.scales else state
        return make("where", self.keeps, make("add" if self.how == "sum" else self.how, scaled, self.term), self.term)


class _NotLinear(Exception):
    pass


def of_kind(number: Node, like: Node) -> Node:
    return make("float", number) if like.kind == "float" else number


def start_of(how: str, dtype: DType) -> Node:
    """The state that an update turns into its own term."""
    return neutral(how, dtype.kind) if dtype.kind == "float" or how == "sum" else const(dtype.ends[how == "min"])


def as_update(value: Node, state: Node, dtype: DType) -> Update | None:
    """A rounding to a narrow type cannot be skipped, and so does not compose."""
    how = next((node.op for node in walk(value) if node.op in ("max", "min") and state in node.free), "sum")
    one, nothing = of_kind(ONE, state), start_of(how, dtype)

    def with_term(update: Update, op: str, term: Node) -> Update:
        if update.term is not nothing:
            term = make(op, update.term, term)
        return Update(
            how, update.keeps, update.scale, make("neg", term) if (op, update.term) == ("sub", nothing) else term
        )

    def scaled(update: Update, op: str, *factor: Node) -> Update:
        term = nothing if update.term is nothing else make(op, update.term, *factor)
        return Update(how, update.keeps, make(op, update.scale, *factor), term)

    @cache
    def parts(node: Node) -> Update:
        op, args = node.op, node.args
        if state not in node.free:
            return Update(how, FALSE, one, node)
        if node is state:
            return Update(how, TRUE, one, nothing)
        if op == "where" and state not in args[0].free:
            a, b = parts(args[1]), parts(args[2])
            pairs = (a.keeps, b.keeps), (a.scale, b.scale), (a.term, b.term)
            return Update(how, *(make("where", args[0], *pair) for pair in pairs))
        if op == "cast" and (node.kind, args[0].kind) == ("float", "float") and not node.payload.is_narrow:
            return parts(args[0])
        if op == "cast" and node.payload == dtype and args[0].kind == "int" and _commutes(parts(args[0]), dtype):
            return parts(args[0])
        varying = [arg for arg in args if state in arg.free]
        others = [arg for arg in args if state not in arg.free]
        if how != "sum" and op == how and others:
            return with_term(parts(varying[0]), op, others[0])
        if how != "sum":
            raise _NotLinear
        if op in ("add", "sub") and not others:  # as in h + rate * (x - h)
            a, b = map(parts, args)
            if a.keeps is b.keeps:
                return with_term(Update(how, a.keeps, make(op, a.scale, b.scale), a.term), op, b.term)
        elif op == "sub" and varying[0] is args[1]:
            return with_term(scaled(parts(args[1]), "neg"), "add", args[0])
        elif op in ("add", "sub"):
            return with_term(parts(varying[0]), op, others[0])
        elif op == "neg" or (op == "mul" and others) or (op == "div" and others == [args[1]]):
            return scaled(parts(varying[0]), op, *others)
        raise _NotLinear

    try:
        return None if dtype.is_narrow else parts(value)
    except _NotLinear:
        return None


def _commutes(update: Update, dtype: DType) -> bool:
    """With the wrap to an integer type. Sums and products always do."""
    low, high = Facts().limits.of(update.term)
    return update.how == "sum" or (dtype.ends[0] <= low and high <= dtype.ends[1])
