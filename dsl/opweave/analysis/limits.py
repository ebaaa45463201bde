"""Numbers between which an integer expression stays. Arithmetic wraps at 64 bits, and these tell where it cannot.

Any size may be near 2^31, so by that alone a flat index over three axes could wrap. A product of sizes and of the
positions that they bound is therefore taken to stay below `_MOST_PRODUCT`, and `wrapping_at` checks that for a call.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..ir.dtypes import DType, choices
from ..ir.nodes import HIGHEST, LOWEST, ZERO, Node, Symbol, const, is_fixed, make, walk
from ..ir.program import Body, Loop, Tensor, sizes_in
from .polynomial import Monomial, Polynomial

MOST_SIZE = 2**31 - 2**16  # leaves an int32 loop counter room to step past the end
_MOST_PRODUCT = 2**40
_MOST_ITERATIONS = 2**47  # a longer loop would run for days
RING_OPS = ("add", "sub", "mul", "neg")

Ends = tuple[int, int]  # both included
ANY: Ends = LOWEST, HIGHEST
Ranges = Mapping[Node, tuple[Node, Node]]


def fits(ends: Ends) -> bool:
    return ends[0] >= LOWEST and ends[1] <= HIGHEST


def range_of(loop: Loop) -> tuple[Node, Node]:
    return ZERO, make("sub", loop.extent, const(1))


class Limits:
    def __init__(self, ranges: Ranges, sizes: Mapping[Symbol, int] | None = None, data: Ends = ANY) -> None:
        """`sizes` are the most that each can be, and `data` limits the 64-bit values that a call gives."""
        self._ranges, self._sizes, self._data = ranges, sizes, data
        self._known: dict[Node, Ends] = {}
        self._outer: Limits | None = None  # it lacks some variables, and knows all that does not depend on them

    def within(self, ranges: Ranges) -> Limits:
        inner = Limits(ranges, self._sizes, self._data)
        is_closed = all(high.free | low.free <= self._ranges.keys() for low, high in self._ranges.values())
        inner._outer = self if is_closed and self._ranges.items() <= ranges.items() else None
        return inner

    def of(self, node: Node) -> Ends:
        if self._outer and node.free <= self._outer._ranges.keys():
            return self._outer.of(node)
        if node not in self._known:
            ends = self._unwrapped(node)
            self._known[node] = ends if fits(ends) else ANY
        return self._known[node]

    def may_wrap(self, node: Node) -> bool:
        """Whether its value may differ from that of its polynomial."""
        return not fits(self._unwrapped(node))

    def may_overflow(self, node: Node) -> bool:
        """Whether its own operation may, which also happens where it undoes an operand's wrap."""
        is_exact = not any(map(self.may_wrap, (node, *node.args)))
        return not (is_exact or fits(self._of_operands(node)))

    def is_small(self, node: Node) -> bool:
        """Whether it is no further from zero than a size can be."""
        return max(map(abs, self.of(node))) <= MOST_SIZE

    def of_polynomial(self, value: Polynomial) -> Ends:
        terms = [_product((factor, factor), self._of_monomial(monomial)) for monomial, factor in value.terms.items()]
        return sum(low for low, _ in terms), sum(high for _, high in terms)

    def _of_position(self, value: Polynomial) -> Ends:
        """start + i is below `stop` where i is below stop - start, however large the two are."""
        low, high = self.of_polynomial(value)
        for variable in () if fits((low, high)) else filter(self._ranges.__contains__, value.atoms):
            (factor, rest), end = value.split(variable), self._ranges[variable][1]
            if factor.constant and is_last(end) and not self.may_wrap(end.args[0]):
                ends = self.of_polynomial(factor * (Polynomial.of(end.args[0]) - 1) + rest)
                low, high = (low, min(high, ends[1])) if factor.constant > 0 else (max(low, ends[0]), high)
        return low, high

    def _of_monomial(self, monomial: Monomial) -> Ends:
        counted = [
            atom
            for at, atom in enumerate(monomial)
            if self._sizes is None and self._follows_a_size(atom) and (atom.op == "size" or atom not in monomial[:at])
        ]
        others = list(monomial)
        for atom in counted:
            others.remove(atom)
        low, high = _product(*map(self.of, counted))
        return _product((max(low, -_MOST_PRODUCT), min(high, _MOST_PRODUCT)), *map(self.of, others))

    def _follows_a_size(self, atom: Node) -> bool:
        ends = self._ranges.get(atom) or declared_range(atom) or (atom, atom)
        if max(map(abs, self.of(atom))) > 2 * MOST_SIZE:
            return False
        return bool(is_fixed(ends[1]) and sizes_in(ends[1])) or any(
            load.op == "load" and load.payload.refinement and sizes_in(load.payload.refinement.limit)
            for load in (walk(ends[1]) if atom.op == "var" else ())
        )

    def _unwrapped(self, node: Node) -> Ends:
        op, args = node.op, node.args
        if node.kind == "bool" or op == "int":
            return 0, 1
        if op == "const":
            return node.payload, node.payload
        if op == "size":
            return 0, MOST_SIZE if self._sizes is None else self._sizes.get(node.payload, MOST_SIZE)
        if ends := self._ranges.get(node) or declared_range(node):
            low, high = self.of(ends[0])[0], self._last(ends[1])
            return low, max(low, min(high, _MOST_ITERATIONS) if ends[0] is ZERO else high)
        if op in RING_OPS:
            value = Polynomial.of(node)
            return self._of_operands(node) if value.atoms == [node] else self._of_position(value)
        if op in ("load", "cast"):
            dtypes = choices(node.payload if op == "cast" else node.payload.dtype)
            low, high = min(dtype.ends[0] for dtype in dtypes), max(dtype.ends[1] for dtype in dtypes)
            return self._data if (low, high) == ANY and op == "load" else (low, high)
        if op in ("standing", "place"):
            return ANY if op == "standing" else (-(2**31), 2**31 - 1)
        if op == "lookup":
            return min(node.payload), max(node.payload)
        if op == "reduce":
            inside = self.within({**self._ranges, args[0]: range_of(Loop(*args[:2]))})
            total = _product((0, inside.of(args[0])[1] + 1), inside.of(args[2]))
            return total if node.payload == "sum" else ANY
        return self._data if op == "scalar" else self._of_operands(node) if args else ANY

    def _last(self, end: Node) -> int:
        """A loop's last value is one less than its extent, which is positive and so does not wrap."""
        return self.of(end.args[0])[1] - 1 if is_last(end) else self.of(end)[1]

    def _of_operands(self, node: Node) -> Ends:
        op, a, b = node.op, self.of(node.args[-len(node.args[-2:])]), self.of(node.args[-1])
        if op in ("add", "sub", "neg"):
            a, b = (0, 0) if op == "neg" else a, b if op == "add" else (-b[1], -b[0])
            return a[0] + b[0], a[1] + b[1]
        if op == "mul":
            return _product(a, b)
        if op in ("min", "max", "where"):
            return (max if op == "max" else min)(a[0], b[0]), (min if op == "min" else max)(a[1], b[1])
        if op == "abs":
            return 0, max(map(abs, a))
        if op == "floordiv":
            step = max(b[0], 1)
            most = max(map(abs, a))
            return (min(0, a[0] // step), max(0, a[1] // step)) if b[0] >= 0 else (-most, most)
        if op == "mod":
            return min(0, b[0] + 1), max(0, b[1] - 1)
        if op in ("shl", "shr"):
            least, most = b if b[0] >= 0 and b[1] < 64 else (0, 63)
            return _product(a, (1, 1 << most)) if op == "shl" else (min(0, a[0] >> least), max(0, a[1] >> least))
        if op == "and" and (masks := [high for low, high in (a, b) if low >= 0]):
            return 0, min(masks)
        if op in ("and", "or", "xor"):
            top = 1 << max((~end if end < 0 else end).bit_length() for end in (*a, *b))
            return 0 if min(a[0], b[0]) >= 0 else -top, top - 1
        return ANY


def is_last(end: Node) -> bool:
    """Whether the end of a range has the pattern that `range_of` gives it."""
    return end.op == "sub" and end.args[1] is const(1)


def declared_range(node: Node) -> tuple[Node, Node] | None:
    """The values that a refined load, a segment number or a code can take in a kernel; a bad index reads as -1."""
    if node.op == "segment":
        if isinstance(node.payload, Tensor):
            return const(-1), make("sub", node.payload.segment_count, const(1))
        return ZERO, const(len(node.payload) - 1)
    if node.op == "load" and (refinement := node.payload.refinement):
        if refinement.kind == "index":
            return const(-1), make("sub", refinement.limit, const(1))
        return ZERO, refinement.limit
    if node.op == "bits":
        return ZERO, const(2**node.payload.bits - 1)
    dtype = node.payload.dtype if node.op in ("load", "field") else node.payload
    if node.op in ("load", "field", "cast") and isinstance(dtype, DType) and dtype.is_narrow and dtype.kind == "int":
        return const(dtype.ends[0]), const(dtype.ends[1])
    return None


def wrapping_at(body: Body, sizes: Mapping[Symbol, int]) -> Node | None:
    """An expression that is taken to fit 64 bits, or 32, and that may not at these sizes."""
    shapes = [size for tensor in body.tensors for size in tensor.shape]
    for store in body.stores:
        ranges = {loop.var: range_of(loop) for loop in store.all_loops}
        assumed, actual, always = Limits(ranges), Limits(ranges, sizes), Limits(ranges, {})
        for node in walk(*store.inputs, *shapes):
            if node.kind == "int" and _room(assumed, node) < min(_room(actual, node), _room(always, node)):
                return node
    return None


def _room(limits: Limits, node: Node) -> int:
    """The bits that it needs, as far as kernels tell them apart."""
    return 128 if limits.may_wrap(node) else 32 if limits.is_small(node) else 64


def _product(*factors: Ends) -> Ends:
    low = high = 1
    for ends in factors:
        corners = [a * b for a in (low, high) for b in ends]
        low, high = min(corners), max(corners)
    return low, high
