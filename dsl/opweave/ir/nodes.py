"""Expressions. Equal expressions are one object, so `is` compares them and dictionaries key on them cheaply.

| op                     | args               | payload                                              |
|------------------------|--------------------|------------------------------------------------------|
| const                  |                    | the number                                           |
| size, var, scalar      |                    | a Symbol                                             |
| load                   | indices            | the Tensor; a tuple argument adds its part last      |
| segment                | position           | a lengths or offsets Tensor, or a tuple of widths    |
| lookup                 | index              | a tuple of integers                                  |
| reduce                 | var, extent, term  | "sum", "max" or "min"                                |
| cast                   | value              | the dtype that it rounds to                          |
| bits                   | value              | the narrow float type whose code it gives            |
| field                  | word, index        | the Packing                                          |
| valid                  | a refined load     |                                                      |
| standing               | score, position    | none; see `ir/standings.py`                          |
| place                  | a standing         |                                                      |
| anything else          | operands           |                                                      |
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from typing import Any

from .dtypes import Kind


@dataclass(eq=False)
class Symbol:
    """The identity and name of a size, a loop variable or a scalar argument."""

    name: str = ""
    runtime: bool = False
    example: int = 64  # for the command line, where no value is given
    usual: int | None = None  # what cost models expect of a run-time size that counts no rows
    is_approximate: bool = False  # of a variable that stands for a value, such as a sum of exp()
    is_ordered: bool = False  # of a loop's variable, which then takes its values one after another


class Node:
    __slots__ = ("__weakref__", "args", "depth", "free", "is_data_free", "kind", "op", "payload", "serial")
    op: str
    args: tuple[Node, ...]
    payload: Any
    kind: Kind
    free: frozenset[Node]  # the loop variables that it depends on
    depth: int
    is_data_free: bool
    serial: int  # orders nodes by creation

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.op, self.args, self.payload, self.kind)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_serials = itertools.count()


def _intern(op: str, args: tuple[Node, ...], payload: Any, kind: Kind) -> Node:
    key = op, args, payload.hex() if isinstance(payload, float) else payload, kind
    with _interning:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node()
            node.op, node.args, node.payload, node.kind = op, args, payload, kind
            node.serial = next(_serials)
            node.depth = 1 + max((arg.depth for arg in args), default=0)
            node.free = frozenset([node] if op == "var" else []).union(*(arg.free for arg in args))
            is_simple = op in ("const", "size", "var") or op in INTEGER_OPS
            node.is_data_free = is_simple and kind != "float" and all(arg.is_data_free for arg in args)
            if op == "reduce":
                node.free -= {args[0]}
    return node


LOWEST, HIGHEST = -(2**63), 2**63 - 1


def _wrapped(value: Any) -> Any:
    return (value - LOWEST) % 2**64 + LOWEST if type(value) is int else value


def const(value: bool | int | float) -> Node:
    kind: Kind = "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"
    return _intern("const", (), _wrapped(value), kind)


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)

MOST_OPERANDS = 32
COMPARISONS = ("lt", "le", "eq", "ne")
MATH = ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "floor", "rint")
INTEGER_OPS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "pow": lambda a, b: pow(a, max(b, 0), 2**64),
    "min": min,
    "max": max,
    "neg": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.not_,
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "int": int,
    "float": float,
    "where": lambda test, chosen, otherwise: chosen if test else otherwise,
}


def size(symbol: Symbol) -> Node:
    return _intern("size", (), symbol, "int")


def var(name: str = "", kind: Kind = "int") -> Node:
    return _intern("var", (), Symbol(name), kind)


def ordered_var(name: str = "") -> Node:
    return _intern("var", (), Symbol(name, is_ordered=True), "int")


def scalar(symbol: Symbol, kind: Kind) -> Node:
    return _intern("scalar", (), symbol, kind)


def make(op: str, *args: Node, payload: Any = None) -> Node:
    """Build a node from operands of matching kinds, folding what is plain."""
    return _fold(op, args, payload) or _intern(op, args, payload, _kind(op, args, payload))


def _kind(op: str, args: tuple[Node, ...], payload: Any) -> Kind:
    if op in COMPARISONS or op == "valid":
        return "bool"
    if op in ("segment", "lookup", "int", "bits", "standing", "place"):
        return "int"
    if op == "float":
        return "float"
    if op in ("load", "field", "cast"):
        kind: Kind = (payload if op == "cast" else payload.dtype).kind
        return kind
    return args[-1].kind


def _fold(op: str, args: tuple[Node, ...], payload: Any) -> Node | None:
    if op in INTEGER_OPS and all(arg.op == "const" and arg.kind != "float" for arg in args):
        return const(INTEGER_OPS[op](*(arg.payload for arg in args)))
    if op == "where" and (args[0].op == "const" or args[1] is args[2]):
        return args[2] if args[0] is FALSE else args[1]
    if op == "lookup" and (args[0].op == "const" or len(set(payload)) == 1):
        return const(payload[args[0].payload if args[0].op == "const" else 0])
    if op == "segment" and isinstance(payload, tuple) and len(payload) == 1:
        return ZERO
    if op == "not" and args[0].op in COMPARISONS and args[0].args[0].kind == "int":
        left, right = args[0].args
        return make({"lt": "le", "le": "lt", "eq": "ne", "ne": "eq"}[args[0].op], right, left)
    if len(args) != 2:
        return None
    if (op == "mod" and args[1] is ONE) or (op in ("floordiv", "mod") and args[1] is ZERO):
        return ZERO
    if (op == "sub" and args[1] is ZERO) or (op == "floordiv" and args[1] is ONE):
        return args[0]
    for one, other in (args, args[::-1]):
        if (op, one) in (("add", ZERO), ("and", TRUE), ("or", FALSE)):
            return other
        if op == "mul" and one.op == "const" and one.payload == 1:
            return other
        if (op, one) in (("mul", ZERO), ("and", FALSE), ("or", TRUE)):
            return one
    return None


def add(*terms: Node) -> Node:
    return reduce(lambda a, b: make("add", a, b), terms)


def mul(*factors: Node) -> Node:
    return reduce(lambda a, b: make("mul", a, b), factors) if factors else ONE


def ceil_div(value: Node, divisor: int) -> Node:
    return make("floordiv", add(value, const(divisor - 1)), const(divisor))


def neutral(reduction: str, kind: Kind) -> Node:
    """What a reduction over nothing gives."""
    values = (0.0, -math.inf, math.inf) if kind == "float" else (0, LOWEST, HIGHEST)
    return const(values[("sum", "max", "min").index(reduction)])


def all_of(conditions: Iterable[Node]) -> Node:
    return reduce(lambda a, b: make("and", a, b), dict.fromkeys(conditions), TRUE)


def flatten(node: Node, op: str) -> list[Node]:
    """The operands of a chain of one associative op. Shared parts can make one huge, so a long one stays in pieces."""
    leaves: list[Node] = []
    waiting = [node]
    while waiting:
        last = waiting.pop()
        if last.op == op and len(leaves) + len(waiting) < MOST_OPERANDS:
            waiting += last.args[::-1]
        else:
            leaves.append(last)
    return leaves


def walk(*roots: Node) -> Iterator[Node]:
    """Every node once, operands before their users."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for arg in node.args:
            if arg not in seen:
                visit(arg)
        seen[node] = None

    for root in roots:
        visit(root)
    return iter(seen)


def find(op: str, *roots: Node) -> list[Node]:
    return [node for node in walk(*roots) if node.op == op]


Rule = Callable[[Node, tuple[Node, ...]], Node | None]


def rewriter(rule: Rule) -> Callable[[Node], Node]:
    """A bottom-up rewrite. `rule` gets a node and its rewritten operands, and gives None to keep the op."""
    done: dict[Node, Node] = {}

    def rewrite(node: Node) -> Node:
        if node not in done:
            args = tuple(map(rewrite, node.args))
            done[node] = rule(node, args) or (make(node.op, *args, payload=node.payload) if args else node)
        return done[node]

    return rewrite


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    return rewriter(lambda node, _: replacements.get(node))(root)


@cache
def numbered_var(number: int) -> Node:
    """For comparing expressions whatever their variables are."""
    return var(str(number))


@lru_cache(1024)
def anonymous(root: Node) -> Node:
    """The same node for all expressions that differ only in their reductions' variables."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "reduce":
            return None
        own = numbered_var(-1 - len({inner.args[0] for inner in find("reduce", args[2])}))
        return make("reduce", own, args[1], substitute(args[2], {args[0]: own}), payload=node.payload)

    return rewriter(rule)(root)


def evaluate(root: Node, sizes: Mapping[Symbol, int], ops: Mapping[str, Callable[..., Any]] = INTEGER_OPS) -> int:
    """The value of an integer expression whose symbols are all in `sizes`."""
    if root.op in ("size", "var"):
        return sizes[root.payload]
    values: dict[Node, Any] = {}
    for node in walk(root):
        if node.args:
            values[node] = _wrapped(ops[node.op](*(values[arg] for arg in node.args)))
        else:
            values[node] = node.payload if node.op == "const" else sizes[node.payload]
    value: int = values[root]
    return value


def is_data_free(*roots: Node) -> bool:
    """Whether `evaluate` can give these from sizes and loop variables alone."""
    return all(root.is_data_free for root in roots)


def is_fixed(node: Node) -> bool:
    """Whether sizes alone give it."""
    return not node.free and is_data_free(node)
