"""Runs a spec's source as ordinary Python loops over lists. It imports nothing of opweave."""

import ast
import functools
import inspect
import itertools
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

from . import arithmetic
from .arithmetic import OPERATORS, Undecided

MOST_ITERATIONS = 150_000


class OutOfRange(Exception):
    """The spec indexes outside a tensor, so it has no result."""


class TooLong(Exception):
    pass


@dataclass(frozen=True)
class Type:
    dtype: str
    shape: tuple = ()
    promise: str = ""  # "index", "extent", "lengths" or "offsets"
    limit: int = 0
    has_none: bool = False
    packed_axis: int | None = None
    is_unique: bool = False

    def __getitem__(self, shape):
        return replace(self, shape=shape if isinstance(shape, tuple) else (shape,))


class Array:
    def __init__(self, kind, elements=None):
        self.kind = kind
        if not 0 <= min(kind.shape, default=0) <= math.prod(kind.shape) <= MOST_ITERATIONS and 0 not in kind.shape:
            raise TooLong
        self.elements = [None] * math.prod(kind.shape) if elements is None else list(elements)

    def _offset(self, where):
        offset = 0
        for index, size in zip(where if type(where) is tuple else (where,), self.kind.shape, strict=True):
            if not 0 <= index < size:
                raise OutOfRange
            offset = offset * size + index
        return offset

    def __getitem__(self, where):
        if (element := self.elements[self._offset(where)]) is None:
            raise Undecided
        return element

    def __setitem__(self, where, value):
        if self.kind.promise and not -self.kind.has_none <= value < self.kind.limit + (self.kind.promise != "index"):
            raise OutOfRange
        self.elements[self._offset(where)] = arithmetic.cast(self.kind.dtype or "i64", value)


class _AsPlainPython(ast.NodeTransformer):
    """`when` becomes `if`, `where` a conditional expression, and each operator a call of the language's own."""

    def _call(self, op, *operands):
        return ast.Call(ast.Name(f"_{type(op).__name__}", ast.Load()), list(operands), [])

    def visit_With(self, node):
        self.generic_visit(node)
        return ast.If(node.items[0].context_expr.args[0], node.body, [])

    def visit_Call(self, node):
        self.generic_visit(node)
        return ast.IfExp(*node.args) if getattr(node.func, "attr", "") == "where" else node

    def visit_BinOp(self, node):
        self.generic_visit(node)
        is_lazy = isinstance(node.op, ast.BitAnd)
        right = ast.Lambda(ast.arguments([], [], None, [], [], None, []), node.right) if is_lazy else node.right
        return self._call(node.op, node.left, right)

    def visit_UnaryOp(self, node):
        return self._call(node.op, self.visit(node.operand))

    def visit_Compare(self, node):
        return self._call(node.ops[0], self.visit(node.left), self.visit(node.comparators[0]))

    def visit_AugAssign(self, node):
        old = ast.parse(ast.unparse(node.target), mode="eval").body
        return self.visit(ast.Assign([node.target], ast.BinOp(old, node.op, node.value)))


class _Loops:
    def __init__(self):
        self.left = MOST_ITERATIONS

    def span(self, start, stop=None, step=1):
        start, stop = (0, start) if stop is None else (start, stop)
        self.left -= max(0, (stop - start) // step)
        if self.left < 0:
            raise TooLong
        if stop - start < -(2**63):  # the bounds wrap, which a spec must not let them
            raise Undecided
        return range(start, stop, step)

    def steps(self, *bounds):
        with arithmetic.regrouping():
            yield from self.span(*bounds)

    def top_k(self, score, count, k):
        return list(enumerate(arithmetic.best(list(map(score, self.span(count))), k)))

    def argmax(self, score, count):
        return next((position for _, position in self.top_k(score, count, 1)), -1)

    def argmin(self, score, count):
        return self.argmax(lambda at: OPERATORS["Sub"](-1, score(at)), count)

    def grid(self, *sizes):
        if not sizes:
            return [()]
        return ((first, *rest) for first in self.span(sizes[0]) for rest in self.grid(*sizes[1:]))

    def ragged(self, segments):
        values = segments if isinstance(segments, tuple) else segments.elements
        is_offsets = isinstance(segments, Array) and segments.kind.promise == "offsets"
        edges = values if is_offsets else [0, *itertools.accumulate(values)]
        return ((number, at) for number, ends in enumerate(itertools.pairwise(edges)) for at in self.span(*ends))

    def softmax(self, score, start, stop=None, sink=None):
        keys = self.span(start, stop)
        return list(zip(keys, arithmetic.softmax_weights(list(map(score, keys)), sink))) if keys else []

    def bucket_sort(self, key, sizes, capacity):
        *batch, count = sizes
        order, starts = [], []
        for point in self.grid(*batch):
            keys = [one if 0 <= (one := key(*point, at)) < capacity else capacity for at in self.span(count)]
            order += sorted(range(count), key=keys.__getitem__)
            starts += [sum(one < bucket for one in keys) for bucket in range(capacity + 1)]
        return Array(Type("i32", tuple(sizes)), order), Array(Type("i32", (*batch, capacity + 1)), starts)


def _extreme(choose):
    def reduce(terms):
        if not (terms := list(terms)):
            raise Undecided
        return functools.reduce(choose, terms)

    return reduce


def _language():
    loops = _Loops()
    dtypes = {name: Type(name) for name in ("f32", "f16", "bf16", "i64", "i32", "i8", "u8", "u4", "i4", "e4m3")}
    return SimpleNamespace(
        **dtypes,
        **{name: name for name in ("In", "InOut", "Out", "Static", "Int", "Float")},
        **{name: getattr(loops, name) for name in ("span", "steps", "grid", "ragged", "softmax", "bucket_sort")},
        **{name: getattr(loops, name) for name in ("top_k", "argmax", "argmin")},
        **{
            name: getattr(arithmetic, name)
            for name in ("minimum", "maximum", "cdiv", "tanh", "exp", "log", "logsumexp")
        },
        op=lambda function: function,
        index=lambda limit, none=None, unique=False: Type("", (), "index", limit, none is not None, is_unique=unique),
        extent=lambda limit: Type("", (), "extent", limit),
        lengths=lambda limit: Type("", (), "lengths", limit),
        offsets=lambda limit: Type("", (), "offsets", limit),
        packed=lambda kind, axis: replace(kind, packed_axis=axis),
        empty=Array,
        temp=Array,
        zeros=lambda kind: Array(kind, [arithmetic.cast(kind.dtype or "i64", 0)] * len(Array(kind).elements)),
        cast=lambda kind, x: arithmetic.cast(kind.dtype, x),
        sum=arithmetic.total,
        amax=_extreme(arithmetic.maximum),
        amin=_extreme(arithmetic.minimum),
    )


def plain_function(source, sizes):
    """The function `spec`, and its parameters, whose defaults are their types or values at these sizes."""
    tree = ast.fix_missing_locations(_AsPlainPython().visit(ast.parse(source)))
    scope = {"ow": _language(), "abs": arithmetic.absolute, **sizes}
    scope |= {f"_{name}": function for name, function in OPERATORS.items()}
    exec(compile(tree, "<plain spec>", "exec"), scope)
    return scope["spec"], inspect.signature(scope["spec"]).parameters
