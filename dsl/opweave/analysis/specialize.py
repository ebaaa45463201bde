"""Fixes a body's dtypes, layouts and all sizes but the run-time ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from math import gcd

from ..ir import nodes
from ..ir.dtypes import F32, I64, DType, DTypeVariable, resolve
from ..ir.nodes import HIGHEST, ZERO, Node, Symbol, const, find, make, rewriter, substitute
from ..ir.program import Body, Layout, Loop, Ranking, Recurrence, Stage, Store, Tensor, with_tensors
from .bounds import Facts
from .conflicts import can_sum, sum_collisions
from .exactness import stored_dtype
from .polynomial import Polynomial

VECTOR_BYTES = 16


@dataclass(frozen=True)
class ArgumentClass:
    """What kernels know about one tensor argument beyond its type."""

    name: str
    layout: Layout
    parts: tuple[int, ...] | None = None
    split_axis: int = 0
    is_plan: bool = False


@dataclass(frozen=True)
class Specialization:
    sizes: tuple[tuple[Symbol, int], ...]
    dtypes: tuple[tuple[DTypeVariable, DType], ...]
    arguments: tuple[ArgumentClass, ...]


@cache
def capacity_symbol(argument: str) -> Symbol:
    """The run-time size that holds the capacity of the plan given for an argument."""
    return Symbol(f"{argument}_capacity", runtime=True)


def specialize(body: Body, how: Specialization) -> Body:
    sizes, dtypes = dict(how.sizes), dict(how.dtypes)
    arguments = {argument.name: argument for argument in how.arguments}
    tensors: dict[Tensor, Tensor] = {}

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "size" and node.payload in sizes:
            return const(sizes[node.payload])
        if node.op == "cast":
            dtype = resolve(node.payload, dtypes)
            is_exact = args[0].kind == dtype.kind and dtype in (F32, I64, stored_dtype(args[0]))
            return args[0] if is_exact else make("cast", *args, payload=dtype)
        if isinstance(node.payload, Tensor):
            tensor = tensors[node.payload]
            if node.op == "load" and tensor.parts:
                args = (*args, make("segment", args[tensor.split_axis], payload=tensor.parts))
            return make(node.op, *args, payload=tensor)
        return None

    rewrite = rewriter(rule)
    for tensor in body.tensors:
        fixed = tensors[tensor] = replace(
            tensor, dtype=resolve(tensor.dtype, dtypes), shape=tuple(map(rewrite, tensor.shape))
        )
        if tensor.refinement:
            fixed.refinement = replace(tensor.refinement, limit=rewrite(tensor.refinement.limit))
        if argument := arguments.get(tensor.name):
            fixed.layout, fixed.parts, fixed.split_axis = argument.layout, argument.parts, argument.split_axis
            fixed.plan_capacity = nodes.size(capacity_symbol(tensor.name)) if argument.is_plan else None
        else:
            fixed.layout = contiguous_layout(fixed)
    return Body(
        tuple(tensors.values()),
        body.scalars,
        tuple(_simplified_stage(with_tensors(stage.map(rewrite), tensors)) for stage in body.stages),
        tuple(tensors[output] for output in body.outputs),
        tuple(replace(one, condition=rewrite(one.condition)) for one in body.requirements),
    )


def contiguous_layout(tensor: Tensor) -> Layout:
    if not tensor.shape:
        return Layout()
    widest = VECTOR_BYTES // tensor.element.size
    row = Polynomial.of(tensor.shape[-1]).divisor({}) if len(tensor.shape) > 1 else 0
    return Layout(
        len(tensor.shape) - 1, gcd(widest, row), tuple(range(len(tensor.shape) - 1)) * (not tensor.refinement)
    )


def _simplified_stage(stage: Stage) -> Stage:
    if isinstance(stage, Recurrence):
        shared: dict[Node, Loop] = {}  # one spelling of each loop's extent
        stores = [simplified(store) for store in stage.stores]
        loops = (tuple(shared.setdefault(loop.var, loop) for loop in store.loops) for store in stores)
        return replace(stage, stores=tuple(replace(store, loops=own) for store, own in zip(stores, loops)))
    if isinstance(stage, Ranking):
        items = simplified(stage.of_items)
        return replace(stage, loops=items.loops, standing=items.value)
    return simplified(stage) if isinstance(stage, Store) else stage


def simplified(store: Store) -> Store:
    store = _simplify_quotients(_simplify_parts(_simplify_extents(store)))
    # An index may have lost its loop, as k // G does where one group is all. An empty tensor cannot take the sum.
    return sum_collisions(store) if can_sum(store) and ZERO not in store.tensor.shape else store


def _simplify_extents(store: Store) -> Store:
    """span(first, first + 128) has 128 iterations."""
    lengths = {loop.extent: Polynomial.of(loop.extent).constant for loop in store.all_loops}
    fixed = {
        extent: const(length) for extent, length in lengths.items() if length is not None and not find("load", extent)
    }
    return store.map(lambda node: substitute(node, fixed))


def _simplify_parts(store: Store) -> Store:
    """Among parts of width R, the position s * R + r lies in part s."""
    facts = Facts().within(*store.all_loops)

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "segment" or not isinstance(node.payload, tuple) or len(set(node.payload)) != 1:
            return None
        width, position = max(node.payload[0], 1), facts.exact(args[0])
        for atom in position.atoms:
            inside = position - Polynomial.of(atom) * Polynomial.of(width)
            ends = inside, -inside + (width - 1), Polynomial.of(atom), -Polynomial.of(atom) + (len(node.payload) - 1)
            if (inside.atoms or width > 1) and all(map(facts.proves_nonnegative, ends)):
                return atom
        return None

    return store.map(rewriter(rule))


def _simplify_quotients(store: Store) -> Store:
    """A group as long as its axis is the only one, so its scale does not vary. And (256 + n) // 128 is 2 + n // 128."""
    facts = Facts().within(*store.all_loops)

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op not in ("floordiv", "mod") or args[1].op != "const" or args[1].payload < 1:
            return None
        if facts.proves(make("and", make("le", ZERO, args[0]), make("lt", *args))):
            return ZERO if node.op == "floordiv" else args[0]
        for offset, rest in (args[0].args, args[0].args[::-1]) if args[0].op == "add" else ():
            if offset.op == "const" and rest.op == "var" and offset.payload % args[1].payload == 0:
                whole = const(offset.payload // args[1].payload * (node.op == "floordiv"))
                return (
                    make("add", whole, rewrite(make(node.op, rest, args[1])))
                    if not facts.limits.may_wrap(args[0])
                    else None
                )
        inner = args[0].args[1] if args[0].op == node.op == "floordiv" else ZERO
        if inner.op == "const" and 0 < inner.payload * args[1].payload <= HIGHEST:
            return make("floordiv", args[0].args[0], make("mul", inner, args[1]))
        return None

    return store.map(rewrite := rewriter(rule))
