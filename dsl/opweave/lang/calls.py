"""One op called inside another's spec. The stages of its first body join the caller's, in the caller's terms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..analysis.dense import dense_product
from ..analysis.polynomial import Polynomial
from ..analysis.sizes import linear_form
from ..errors import SpecError
from ..ir import nodes
from ..ir.dtypes import DType, DTypeVariable, choices, is_mixed
from ..ir.nodes import Node, const, make, rewriter, substitute
from ..ir.parameters import (
    DTypeParameter,
    Parameter,
    ScalarParameter,
    SizeParameter,
    TensorParameter,
    TensorType,
    WidthsParameter,
)
from ..ir.program import Grouping, Loop, Recurrence, Requirement, Stage, Store, Tensor, with_tensors
from ..ir.text import text
from .spec import Spec
from .tensors import PackedValue, TensorValue, unstored
from .trace import current, here, mistake
from .types import Element
from .values import Value, convert, integer, lift


def is_traced(arguments: Sequence[Any]) -> bool:
    return any(isinstance(argument, TensorValue) for argument in arguments)


def inlined(spec: Spec, arguments: Sequence[Any]) -> TensorValue | tuple[TensorValue, ...] | None:
    outputs = _Call(spec).run(arguments)
    return outputs if len(outputs) > 1 else next(iter(outputs), None)


class _Call:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._trace = spec, current()
        self._equations: list[tuple[str, Node, Node]] = []  # an argument, a size of the op's, and the caller's
        self._values: dict[Node, Node] = {}  # of its sizes and scalars
        self._dtypes: dict[DTypeVariable, DType | DTypeVariable] = {}
        self._given: dict[str, TensorValue] = {}
        self._tensors: dict[Tensor, Tensor] = {}
        self._own = rewriter(self._rule)

    def _error(self, name: str, message: str) -> SpecError:
        return mistake(f"{self._spec.name}: {name} {message}")

    def run(self, arguments: Sequence[Any]) -> tuple[TensorValue, ...]:
        trace = self._trace
        if trace.loops or trace.guards:
            raise mistake(f"{self._spec.name} takes whole tensors, so call it outside all loops and conditions")
        body = self._spec.bodies(tuple(map(self._take, self._spec.parameters, arguments)))[0]
        self._solve()
        trace.calls |= {**self._spec.calls, self._spec: here()}
        for tensor in body.tensors:
            if tensor.role in ("temp", "out"):
                self._tensors[tensor] = self._new(tensor)
            elif stored := _storage(self._given[tensor.name], self._kind_of(tensor.name)):
                self._tensors[tensor] = stored
        for written in (self._tensors[one] for one in body.tensors if one.role == "inout"):
            if sum(value._tensor is written for value in self._given.values()) > 1:
                raise self._error(written.name, "is written, so it cannot be another argument too")
        trace.requirements += [replace(one, condition=self._own(one.condition)) for one in body.requirements]
        for stage in body.stages:
            for part in stage.stores if isinstance(stage, Recurrence) else [stage]:
                trace.stages.append(own := self._stage(part))
                for tensor in own.written:
                    trace.writes.setdefault(tensor, []).append(here())
        return tuple(TensorValue(self._tensors[tensor]) for tensor in body.outputs)

    def _kind_of(self, name: str) -> TensorType:
        return next(one.type for one in self._spec.parameters if isinstance(one, TensorParameter) and one.name == name)

    def _take(self, parameter: Parameter, value: Any) -> Any:
        """Gives what the op's body is traced for."""
        name = parameter.name
        if isinstance(parameter, TensorParameter):
            return False if value is None and parameter.type.optional else self._take_tensor(parameter, value)
        if isinstance(parameter, ScalarParameter):
            number = integer(value, name) if parameter.node.kind == "int" else lift(value)
            if number._reads:
                raise self._error(name, "must not come from a tensor that the spec writes")
            self._values[parameter.node] = convert(number._node, parameter.node.kind)
            return None
        if isinstance(parameter, SizeParameter):
            size = integer(value, name)._node
            if not nodes.is_fixed(size) or (parameter.static and size.op != "const"):
                raise self._error(name, f"must be {'a Python int' if parameter.static else 'a size'}, not {text(size)}")
            self._equations.append((name, nodes.size(parameter.symbol), size))
            return size.payload if parameter.static else None
        if isinstance(parameter, DTypeParameter):
            if not isinstance(value, Element):
                raise self._error(name, f"is {value!r}, expected a dtype such as opweave.bf16")
            self._take_dtype(name, parameter.variable, dtype := self._trace.known(value._dtype))
            return dtype.kind
        if isinstance(parameter, WidthsParameter):
            if not (isinstance(value, tuple) and all(type(width) is int and width >= 0 for width in value)):
                raise self._error(name, f"is {value!r}, expected a tuple of Python ints")
            widths = parameter.widths
            self._equations += [(name, widths.total, const(sum(value))), (name, widths.count, const(len(value)))]
            return value
        kind = type(parameter.default)
        is_of_kind = type(value) is kind or (kind, type(value)) == (float, int)
        if not is_of_kind or (parameter.choices and value not in parameter.choices):
            raise self._error(name, f"is {value!r}, expected {parameter.choices or f'a Python {kind.__name__}'}")
        return kind(value)

    def _take_tensor(self, parameter: TensorParameter, value: Any) -> Any:
        name, kind = parameter.name, parameter.type
        if not isinstance(value, TensorValue) or len(value.shape) != len(kind.shape):
            raise self._error(name, f"is {value!r}, expected a tensor of this spec with {len(kind.shape)} axes")
        if kind.packed and not _storage(value, kind):
            raise self._error(name, "must be packed as the op declares it")
        tensor = _storage(value, kind) or value._tensor
        if parameter.written and tensor.role == "in":
            raise self._error(name, f"is written, and {tensor.name} is In")
        if tensor.role == "temp" and tensor not in self._trace.writes and not parameter.written:
            raise unstored(tensor, here())
        self._given[name] = value
        self._equations += [(name, *pair) for pair in zip(kind.shape, tensor.shape)]
        self._take_promise(name, kind, tensor, parameter.written)
        if not (kind.refinement or (tensor.refinement and kind.dtype.kind == "int")):
            self._take_dtype(name, kind.dtype, tensor.dtype)
        elif isinstance(kind.dtype, DTypeVariable):
            self._dtypes.setdefault(kind.dtype, tensor.dtype)
        return tensor.dtype.kind if is_mixed(kind.dtype) else True

    def _take_promise(self, name: str, kind: TensorType, tensor: Tensor, is_written: bool) -> None:
        wanted, given = kind.refinement, tensor.refinement
        if given and not wanted and (is_written or given.far_none):
            raise self._error(name, f"is a plain tensor, and {tensor.name} is an {given.kind}()")
        if not wanted:
            return
        if not (given and given.kind == wanted.kind and given.none in (None, wanted.none)):
            raise self._error(name, f"takes {wanted.kind}() values, so declare {tensor.name} likewise")
        if wanted.is_unique and not given.is_unique:
            raise self._error(name, f"must be unique, so declare {tensor.name} with unique=True")
        self._equations.append((name, wanted.limit, given.limit))

    def _take_dtype(self, name: str, wanted: DType | DTypeVariable, given: DType | DTypeVariable) -> None:
        if others := [dtype.name for dtype in choices(given) if dtype not in choices(wanted)]:
            raise self._error(name, f"may be {others[0]}, expected {' or '.join(one.name for one in choices(wanted))}")
        known = self._dtypes.setdefault(wanted, given) if isinstance(wanted, DTypeVariable) else given
        if known != given and (len(choices(given)) > 1 or choices(known) != choices(given)):
            raise self._error(name, f"is of {given.name}, and an earlier argument makes {wanted.name} {known.name}")

    def _solve(self) -> None:
        """What the caller's sizes do not settle becomes a condition on its own calls."""
        for _ in self._spec.sizes:
            for _, size, given in self._equations:
                if form := linear_form(size, {one.payload for one in self._values}):
                    factor, rest = (substitute(part, self._values) for part in form[1:])
                    self._values[nodes.size(form[0])] = _quotient(make("sub", given, rest), factor)
        for name, size, given in self._equations:
            wanted = substitute(size, self._values)
            gap, reason = (Polynomial.of(wanted) - Polynomial.of(given)).constant, f"{text(given)} for its {text(size)}"
            if gap:
                raise self._error(name, f"has {reason}, expected {text(wanted)}")
            if gap is None:
                reason = f"{self._spec.name} takes {name} with {reason}, which must be {text(wanted)}"
                self._trace.requirements.append(Requirement(make("eq", wanted, given), here(), reason))

    def _dtype(self, dtype: DType | DTypeVariable) -> DType | DTypeVariable:
        return self._dtypes[dtype.whole or dtype] if isinstance(dtype, DTypeVariable) else dtype

    def _new(self, tensor: Tensor) -> Tensor:
        promise = tensor.refinement and replace(tensor.refinement, limit=self._own(tensor.refinement.limit))
        made = Tensor(tensor.name, self._dtype(tensor.dtype), tuple(map(self._own, tensor.shape)), "temp", promise)
        self._trace.tensors.append(made)
        self._trace.made_at[made] = here()
        return made

    def _rule(self, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "var":  # stores that share a loop promise not to meet across it, which two calls do not
            return (nodes.ordered_var if node.payload.is_ordered else nodes.var)(node.payload.name)
        if node.op == "cast":
            return make("cast", *args, payload=self._dtype(node.payload))
        if isinstance(node.payload, Tensor):
            tensor = self._tensors.get(node.payload)
            return make(node.op, *args, payload=tensor) if tensor else self._element(node.payload.name, args)
        return self._values.get(node)

    def _element(self, name: str, indices: Sequence[Node]) -> Node:
        """Of a view, a packed tensor or a fill."""
        value = self._given[name]
        loops = [Loop(nodes.var(), size._node) for size in value.shape]
        self._trace.loops += loops
        element = value[tuple(Value(loop.var) for loop in loops)]._node
        self._trace.loops.clear()
        return substitute(element, {loop.var: index for loop, index in zip(loops, indices)})

    def _stage(self, stage: Stage) -> Stage:
        assert not isinstance(stage, Recurrence | Grouping)
        loops = tuple(Loop(self._own(loop.var), self._own(loop.extent)) for loop in stage.loops)
        own = with_tensors(replace(stage.map(self._own), loops=loops), self._tensors)
        if isinstance(own, Store) and own.by_library:  # which takes only the call's own arguments
            product = dense_product(own)
            return replace(own, by_library=bool(product and {product.left.role, product.right.role} == {"in"}))
        return own


def _storage(value: TensorValue, kind: TensorType) -> Tensor | None:
    """The tensor whose elements the op would load as they are, if there is one."""
    if kind.packed and isinstance(value, PackedValue):
        is_alike = (value._packed.packing, value._packed.axis) == (kind.packed.packing, kind.packed.axis)
        return value._words._tensor if is_alike else None
    return value._tensor if type(value) is TensorValue and value._fill is None and not kind.packed else None


def _quotient(size: Node, factor: Node) -> Node:
    """Exact where that shows, so that 2 * H over 2 is H."""
    if factor is nodes.ONE:
        return size
    whole, count = Polynomial.of(size), factor.payload if factor.op == "const" else 0
    if count and all(number % count == 0 for number in whole.terms.values()):
        return Polynomial({monomial: number // count for monomial, number in whole.terms.items()}).node()
    return make("floordiv", size, factor)
