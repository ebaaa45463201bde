"""Writes the body of one C++ function from expressions.

Every load guards itself, so any expression may be computed early. Each is computed once, in the outermost block that
has its variables.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from math import log2

from ..analysis.access import local_indices, local_shape
from ..analysis.bounds import Facts
from ..analysis.limits import MOST_SIZE, RING_OPS
from ..analysis.safety import in_range
from ..ir import nodes
from ..ir.nodes import COMPARISONS, MATH, ONE, ZERO, Node, const, is_fixed, make, neutral, walk
from ..ir.program import Loop, Tensor
from .arguments import Arguments
from .names import Names, c_type, narrowed, packing_type

_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_CALLS = {"min": "minimum", "max": "maximum", "abs": "absolute", "floordiv": "floor_div", "mod": "floor_mod"}
_APPROXIMATE = ("exp", "expm1", "log", "log1p", "rsqrt", "tanh", "erf")
_KEEPING_ERRORS = ("add", "sub", "mul", "div", "abs", "max")
_LONGEST_INLINE = 70


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    values: dict[Node, str] = field(default_factory=dict)
    is_fence: bool = False  # nothing is hoisted out of it
    rewrites: Node | None = None  # an element that its iterations store again and again

    def pins(self, node: Node) -> bool:
        return self.rewrites is not None and self.rewrites in walk(node)


def bare(expression: str) -> str:
    """Without its outer brackets."""
    depths = accumulate((c == "(") - (c == ")") for c in expression[:-1])
    return expression[1:-1] if expression.startswith("(") and all(depths) else expression


def conjunction(conditions: Iterable[str]) -> str:
    unique = list(dict.fromkeys(condition for condition in conditions if condition != "true"))
    return " && ".join(c if re.search(r"\|\||\?", c) else bare(c) for c in unique) or "true"


class Function:
    def __init__(self, arguments: Arguments, facts: Facts) -> None:
        self.arguments, self.facts, self.names = arguments, facts, Names()
        self.loop_pragma = ""
        self._blocks = [_Block()]
        self._live: dict[Node, str] = {}

    def render(self, signature: str) -> str:
        lines = self._blocks[0].lines
        if len(lines) == 1 and len(signature) + len(lines[0]) < 100:
            return f"OW_FN static {signature} {{ {lines[0]} }}"
        return "\n".join([f"OW_FN static {signature} {{", *_indented(lines), "}"])

    def line(self, text: str) -> None:
        self._blocks[-1].lines.append(text)

    def know(self, node: Node, text: str, live: str | None = None) -> None:
        """Give a node's value. `live` tells whether a variable is inside its loop's range, if it may not be."""
        self._blocks[-1].values[node] = text
        self._live.pop(node, None)
        if live:
            self._live[node] = live

    def define(self, variable: Node, text: str, live: str | None = None) -> str:
        name = self.names.fresh(variable.payload.name or "i")
        self.line(f"const {self.type_of(variable)} {name} = {text};")
        self.know(variable, name, live)
        return name

    def forget(self, tensor: Tensor) -> None:
        """After a store to it."""
        stale: dict[Node, bool] = {}
        for block in self._blocks:
            for node in walk(*block.values):
                stale[node] = node.payload is tensor or any(stale[arg] for arg in node.args)
            block.values = {node: text for node, text in block.values.items() if not stale[node]}

    def knows(self, node: Node) -> bool:
        return any(node in block.values for block in self._blocks)

    @contextmanager
    def block(self, header: str, *, pragma: str = "", fence: bool = False) -> Iterator[None]:
        self._blocks.append(_Block(is_fence=fence))
        facts = self.facts
        yield
        self.facts = facts if fence else self.facts  # the loops inside a fence are of no use after it
        lines = self._blocks.pop().lines
        self._blocks[-1].lines += [f"#pragma {pragma}"] * bool(pragma) + [
            f"{header} {{".strip(),
            *_indented(lines),
            "}",
        ]

    def guarded(self, conditions: Iterable[Node]) -> AbstractContextManager[None]:
        test = self.holds(conditions)
        return nullcontext() if test == "true" else self.block(f"if ({test})", fence=True)

    @contextmanager
    def loop(self, loop: Loop, pragma: str = "") -> Iterator[None]:
        name, extent = self.names.fresh(loop.var.payload.name or "i"), self.value(loop.extent)
        self.facts = self.facts.within(loop)
        header = f"for ({self.type_of(loop.extent)} {name} = 0; {name} < {extent}; ++{name})"
        with self.block(header, pragma=pragma or self.loop_pragma):
            self.know(loop.var, name)
            yield

    def rewriting(self, target: Node) -> None:
        """The open loop may store to this element more than once, so what reads it stays inside."""
        self._blocks[-1].rewrites = target

    def type_of(self, node: Node) -> str:
        is_short = node.kind != "int" or self.facts.fits_int32(node)
        is_short = is_short or (node.op in ("var", "floordiv", "mod") and self.facts.limits.is_small(node))
        return node.kind if is_short else "i64"

    def value(self, node: Node) -> str:
        for block in reversed(self._blocks):
            if node in block.values:
                return block.values[node]
            if block.pins(node):
                break
        with self._in_home_of(node):
            text = self._expression(node)
            if len(text) > _LONGEST_INLINE or node.op in ("segment", "pow", *MATH):
                text = self._local(self.type_of(node), node.op, text)
            self._blocks[-1].values[node] = text
        return text

    def count(self, extent: Node) -> str:
        """A loop's length, in the range of an int. A call checks one that sizes give; data must not give a longer."""
        if not self.facts.fits_int32(extent):
            low, high = self.facts.limits.of(extent)
            extent = make("max", extent, ZERO) if low < -(2**31) else extent
            extent = make("min", extent, const(MOST_SIZE)) if high > MOST_SIZE and not is_fixed(extent) else extent
        return bare(self.value(extent))

    def holds(self, conditions: Iterable[Node], *others: str) -> str:
        return conjunction([*others, *(self.value(test) for test in conditions if not self.facts.proves(test))])

    def liveness(self, *roots: Node) -> list[str]:
        return [live for variable, live in self._live.items() if any(variable in root.free for root in roots)]

    def element(self, load: Node) -> tuple[str, str]:
        """The pointer and the offset of an element, unguarded."""
        tensor: Tensor = load.payload
        terms = [
            self.value(index) if axis == tensor.layout.unit_axis else f"{self.value(index)} * {self.stride(load, axis)}"
            for axis, index in enumerate(local_indices(load))
            if index is not ZERO and (tensor.shape[axis] is not ONE or axis == tensor.layout.unit_axis)
        ]
        return self.arguments.field(tensor) + self._part(load), bare(" + ".join(terms)) or "0"

    def span(self, load: Node) -> str:
        """Where the tensor, or the part of it that a load reads, begins and ends."""
        tensor: Tensor = load.payload
        lasts = [make("sub", size, ONE) for size in local_shape(load)]
        terms = [
            self.value(last) + f" * {self.stride(load, axis)}" * (axis != tensor.layout.unit_axis)
            for axis, last in enumerate(lasts)
            if last is not ZERO
        ]
        begin = self.arguments.field(tensor) + self._part(load)
        return f"{begin}, {begin} + ({' + '.join([*terms, '1'])})"

    def stride(self, load: Node, axis: int) -> str:
        return f"{self.arguments.field(load.payload)}stride{self._part(load)}[{axis}]"

    def groups(self, tensor: Tensor, capacity: Node, slots: Node) -> str:
        sizes = ", ".join(f"int({bare(self.value(size))})" for size in (capacity, slots))
        return f"Groups{{{self.arguments.field(tensor)}, {sizes}}}"

    def segment_arguments(self, tensor: Tensor, position: str) -> str:
        assert tensor.refinement
        values = self.arguments.field(tensor)
        sizes = ", ".join(bare(self.value(size)) for size in (tensor.segment_count, tensor.refinement.limit))
        return f"{values}, {values}stride[0], {sizes}, {position}"

    def segment_call(self, function: str, tensor: Tensor, position: str) -> str:
        return f"{function}<{str(tensor.is_offsets).lower()}>({self.segment_arguments(tensor, position)})"

    def stored(self, tensor: Tensor, value: Node) -> str:
        text, element = bare(self.value(value)), c_type(tensor.element)
        return f"{element}({text})" if tensor.dtype.kind == "int" else narrowed(tensor.element, text)

    @contextmanager
    def _in_home_of(self, node: Node) -> Iterator[None]:
        def must_hold(block: _Block) -> bool:
            return block.is_fence or any(variable in block.values for variable in node.free) or block.pins(node)

        home = max((at for at, block in enumerate(self._blocks) if must_hold(block)), default=0)
        inner, self._blocks = self._blocks[home + 1 :], self._blocks[: home + 1]
        yield
        self._blocks += inner

    def _local(self, kind: str, name: str, text: str) -> str:
        local = self.names.fresh(name)
        self.line(f"const {kind} {local} = {bare(text)};")
        return local

    def _part(self, load: Node) -> str:
        return f"[{bare(self.value(load.args[-1]))}]" if load.payload.parts else ""

    def _expression(self, node: Node) -> str:
        op = node.op
        if op == "const":
            return _literal(node.payload)
        if op in ("size", "scalar"):
            return self.arguments.field(node.payload)
        if op == "load":
            return self._load(node)
        if op == "valid":
            self.value(node.args[0])
            if not self.knows(node):  # a hook was given the value alone
                self._load(node.args[0])
            return self.value(node)
        if op == "reduce":
            return self._serial_reduction(node)
        assert op != "var", f"{node.payload.name} is not bound"
        args = [self.value(arg) for arg in node.args]
        if op == "segment" and isinstance(node.payload, Tensor):
            return self.segment_call("segment_of", node.payload, bare(args[0]))
        if op == "segment":
            return f"({' + '.join(f'({args[0]} >= {edge})' for edge in accumulate(node.payload[:-1]))})"
        if op == "lookup":
            cases = "".join(f"{args[0]} == {at} ? {value} : " for at, value in enumerate(node.payload[:-1]))
            return f"({cases}{node.payload[-1]})"
        if op == "cast" and node.kind == "float":
            return f"widen({narrowed(node.payload, bare(args[0]))})"
        if op == "bits":
            return f"int({narrowed(node.payload, bare(args[0]))})"
        if op == "field":
            return f"{packing_type(node.payload)}::field({bare(args[0])}, {bare(args[1])})"
        if op == "cast":
            element = c_type(node.payload)
            return f"{f'saturate<{element}>' if node.args[0].kind == 'float' else element}({bare(args[0])})"
        if op == "where":
            return f"({args[0]} ? {args[1]} : {args[2]})"
        if op in MATH or (op, node.kind) == ("pow", "float"):
            return f"math::{op}({', '.join(map(bare, args))})"
        if op == "pow":
            return f"whole_power({', '.join(map(bare, args))})"
        if op == "standing":
            return f"standing({node.args[0].kind}({bare(args[0])}), {bare(args[1])})"
        if op == "place":
            return f"place_of({bare(args[0])})"
        if op == "div" and _is_approximate(node.args[1]):
            return f"quick_quotient({bare(args[0])}, {bare(args[1])})"
        if op == "div" and _is_plain_divisor(node.args[1]):
            return f"constant_quotient({bare(args[0])}, {bare(args[1])})"
        if op in ("int", "float"):
            return f"{op}({bare(args[0])})"
        return self._arithmetic(node, args)

    def _arithmetic(self, node: Node, args: Sequence[str]) -> str:
        op = node.op
        if op == "not":
            return f"!{args[0]}"
        if node.kind == "bool":
            sign = _SIGNS[op] if op in COMPARISONS else {"and": "&&", "or": "||", "xor": "!="}[op]
            return f"({args[0]} {sign} {args[1]})"
        kind, operand_kinds = self.type_of(node), {self.type_of(arg) for arg in node.args}
        if op in ("floordiv", "mod") and self.facts.proves(
            make("and", make("le", ZERO, node.args[0]), make("lt", ZERO, node.args[1]))
        ):
            divisor = node.args[1].payload if node.args[1].op == "const" else 0
            if divisor.bit_count() == 1 and divisor < 2**32:  # a compiler does not know that the value has no sign
                return (
                    f"({args[0]} >> {divisor.bit_length() - 1})" if op == "floordiv" else f"({args[0]} & {divisor - 1})"
                )
            return f"({args[0]} {'/' if op == 'floordiv' else '%'} {args[1]})"
        if op in _CALLS:
            return f"{_CALLS[op]}<{'i64' if 'i64' in operand_kinds else kind}>({', '.join(map(bare, args))})"
        if op == "shr":
            return f"(i64({bare(args[0])}) >> ({args[1]} & 63))"
        if op == "shl":
            return f"i64(u64({bare(args[0])}) << ({args[1]} & 63))"
        # C++ leaves a signed overflow undefined, and its compilers reason as if there were none.
        wraps = node.kind == "int" and op in RING_OPS and self.facts.limits.may_overflow(node)
        first = f"{'u64' if wraps else 'i64'}({bare(args[0])})" if wraps or kind == "i64" else args[0]
        return "i64" * wraps + (f"(-{first})" if op == "neg" else f"({first} {_SIGNS[op]} {args[1]})")

    def _load(self, node: Node) -> str:
        tensor: Tensor = node.payload
        refinement = tensor.refinement
        guard = self.holds(in_range(tensor, node.args), *self.liveness(node))
        if refinement and tensor.plan_capacity is not None:
            text = (
                f"{self.groups(tensor, tensor.plan_capacity, refinement.limit)}.key({bare(self.value(node.args[0]))})"
            )
        else:
            text = "{}[{}]".format(*self.element(node))
        absent = -1 if refinement and refinement.kind == "index" else 0
        text = f"widen({text})" if node.kind == "float" else text
        text = text if guard == "true" else f"{guard} ? {text} : {_literal(0.0) if node.kind == 'float' else absent}"
        if refinement is None:
            return self._local(self.type_of(node), tensor.name, text)
        raw = self._local(c_type(tensor.element), f"{tensor.name}_raw", text)
        below = "<" if refinement.kind == "index" else "<="
        test = f"{refinement.lowest} <= {raw} && {raw} {below} {self.value(refinement.limit)}"
        if refinement.far_none:
            inside = self._local("bool", f"{tensor.name}_inside", test)
            is_none = f"{raw} == {_literal(refinement.far_none)}"
            self._blocks[-1].values[make("valid", node)] = f"({inside} || {is_none})"
            return self._local(self.type_of(node), tensor.name, f"{inside} ? {raw} : -1")
        valid = self._blocks[-1].values[make("valid", node)] = self._local("bool", f"{tensor.name}_ok", test)
        return self._local(self.type_of(node), tensor.name, f"{valid} ? {raw} : {absent}")

    def _serial_reduction(self, node: Node) -> str:
        kind, total = "float" if node.kind == "float" else "i64", self.names.fresh(node.payload)
        self.line(f"{kind} {total} = {self.value(neutral(node.payload, node.kind))};")
        with self.loop(Loop(*node.args[:2])):
            self.line(f"{total} = {node.payload.title()}::combine<{kind}>({total}, {bare(self.value(node.args[2]))});")
        return total


@lru_cache(1024)
def _is_plain_divisor(node: Node) -> bool:
    """A constant of a moderate size. The C++ compilers see to powers of two."""
    return node.op == "const" and 2**-30 < abs(node.payload) < 2**30 and not log2(abs(node.payload)).is_integer()


def _is_approximate(node: Node) -> bool:
    """Whether a function that is not rounded correctly decides its last bits, so that no quotient by it is exact."""
    if node.op == "var":
        return bool(node.payload.is_approximate)
    operands = node.args[2:] if node.op == "reduce" else node.args if node.op in _KEEPING_ERRORS else ()
    return node.op in _APPROXIMATE or any(map(_is_approximate, operands))


def stand_in(node: Node, name: str) -> Node:
    """A variable for a value that is worked out apart."""
    variable = nodes.var(name, node.kind)
    variable.payload.is_approximate = _is_approximate(node)
    return variable


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _literal(value: bool | int | float) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        text = f"{value + 1}ll - 1" if value == -(2**63) else f"{value}{'ll' * (abs(value) >= 2**31)}"
    elif math.isfinite(value) and (value == 0 or 1e-37 < abs(value) < 3e38):
        text = f"{value!r}f"
    else:
        single = math.copysign(math.inf, value) if abs(value) > 3.4028235e38 else value
        return f"float_of_bits({struct.unpack('I', struct.pack('f', single))[0]:#x}u)"
    return f"({text})" if text.startswith("-") else text
