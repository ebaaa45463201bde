"""The specs that train an op: a forward that also returns what is saved, and a backward. Both are ordinary ops."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from ..ir.dtypes import DTypeVariable, choices
from ..ir.nodes import make
from ..ir.parameters import DTypeParameter, Parameter, SizeParameter, TensorParameter, TensorType, size_expressions
from ..ir.program import Body, Store, Tensor, sizes_in
from ..lang.spec import Spec, Statics
from .backward import Backward, backward_of
from .decoding import with_decoded_operands
from .own import OwnBackward, own_backward
from .saving import needed_for, read_by, saving_bodies
from .stages import Stages
from .statistics import with_statistics


class Derivation:
    """For one set of static arguments. `wanted` names the arguments that need a gradient.

    `saving` takes the forward's arguments, and returns its results and then some temps. `saved` says which of all
    those a backward takes. Raises SpecError with the line that it cannot derive.
    """

    def __init__(self, forward: Spec, statics: Statics, wanted: Sequence[str]) -> None:
        body, *others = forward.bodies(statics)
        self.forward, self.statics, self.wanted = forward, statics, tuple(wanted)
        self._names = Stages({one.name for one in (*body.tensors, *forward.parameters, *forward.sizes)})
        self._statistics = with_statistics(body, self._names.free_name)
        self._written = [one for one in body.tensors if one.role == "inout" and has_gradient(one)]
        self._gradients = {
            one: Tensor(self._names.free_name(f"{one.name}_gradient"), one.dtype, one.shape, "in")
            for one in (*self._written, *body.outputs)
        }
        self.takes_gradient_of = tuple(one.name for one in self._written)
        self.results = tuple(map(has_gradient, body.outputs))
        self._whole = self._derived(self.results)
        self._saved, self.tapes = self._whole.worth_saving, self._whole.tapes
        returned = [*body.outputs, *(one for one in self._saved if one.role == "temp")]
        self.saved = tuple(map(returned.index, self._saved))
        self.saving = forward
        if len(returned) > len(body.outputs):
            bodies = saving_bodies(self._statistics, others, self._saved)
            name = self._name("saving", [one.name for one in returned])
            doc = f"{forward.name}, which also returns what its backward takes."
            self.saving = DerivedSpec(forward, name, doc, forward.parameters, bodies)

    def backward(self, results: Sequence[bool] | None = None, chunks: int = 1) -> BackwardSpec:
        """`results` says which of the forward's have a gradient; by default, all that can.

        In several `chunks`, a recurrence takes more kernels and so many times less scratch for its `tapes`.
        """
        results = self.results if results is None else tuple(results)
        body = (self._whole if (results, chunks) == (self.results, 1) else self._derived(results, chunks)).body(
            self._saved
        )
        gradients = [_handed_on(one, body, [*self._gradients.values()]) for one in body.outputs]
        outputs = tuple(dict.fromkeys(one for one in gradients if one.role == "out"))
        stages = needed_for(outputs, body.stages)
        used = read_by(stages).union(*(stage.written for stage in stages))
        # The gradients stay even if nothing reads them, since a call needs a tensor to give it a device.
        tensors = tuple(one for one in body.tensors if one in used or one in self._gradients.values())
        body = replace(body, tensors=tensors, stages=tuple(stages), outputs=outputs)
        offered = [*self._offered({one.name for one in tensors if one.role == "in"})]
        spec = BackwardSpec(
            self.forward,
            self._name(
                "backward",
                [*(compress(self.wanted, (one in outputs for one in gradients))), *results, *[chunks] * (chunks > 1)],
            ),
            f"The gradients of {', '.join(self.wanted)} in {self.forward.name}.",
            [*filter(None, offered)],
            [body, *filter(None, [with_decoded_operands(body)])],
        )
        spec.saving, spec.saved, spec.takes_gradient_of = self.saving, self.saved, self.takes_gradient_of
        spec.takes = tuple(at for at, one in enumerate(offered) if one)
        spec.gives = tuple(map([*outputs, *self._gradients.values()].index, gradients))
        return spec

    def traced_own(self) -> Body:
        """All of the backward that the user has written."""
        assert isinstance(self._whole, OwnBackward)
        return self._whole.traced

    def _offered(self, read: set[str]) -> Iterator[Parameter | None]:
        """In the order that `BackwardSpec` gives, with None for what it does not take."""
        forward = self.forward
        tensors = [one for one in forward.parameters if isinstance(one, TensorParameter)]
        given = {one.name for one in self._statistics.body.tensors if one.role in ("in", "inout")}
        unread = [one for one in tensors if one.name in given - read]
        for one in forward.parameters:
            if not isinstance(one, TensorParameter):
                yield one
            else:
                yield replace(one, written=False) if one.name in given & read else None
        sizes = set(sizes_in(*(size for one in unread for size in size_expressions(one))))
        sizes -= {one.symbol for one in forward.parameters if isinstance(one, SizeParameter)}
        yield from (SizeParameter(f"size_{one.name}", one, False) if one in sizes else None for one in forward.sizes)
        dtypes = {one.type.dtype for one in unread if not one.type.refinement}
        for variable in forward.dtype_variables:
            yield DTypeParameter(f"dtype_{variable.name}", variable) if variable in dtypes else None
        for tensor in (*self._saved, *self._gradients.values()):
            dtype = (tensor.dtype.whole or tensor.dtype) if isinstance(tensor.dtype, DTypeVariable) else tensor.dtype
            kind = TensorType(dtype, tensor.shape, tensor.refinement)
            yield TensorParameter(tensor.name, kind, False) if tensor.name in read else None

    def _name(self, suffix: str, features: Sequence[object]) -> str:
        """Each derived op has its own, or a tuning table for one would look like an outdated table for another."""
        return f"{self.forward.name}_{suffix}_{zlib.crc32(repr((self.statics, features)).encode()) >> 16:04x}"

    def _derived(self, results: Sequence[bool], chunks: int = 1) -> Backward | OwnBackward:
        forward, body = self.forward, self._statistics.body
        given = {one: self._gradients[one] for one in (*self._written, *compress(body.outputs, results))}
        tensors = {tensor.name: tensor for tensor in body.tensors}
        wanted = [tensors[name] for name in self.wanted]
        if forward.own_backward:
            absent = [gradient for one, gradient in self._gradients.items() if one not in given]
            return own_backward(forward, self.statics, [*given.values()], absent, wanted)
        for called, line in forward.calls.items():
            if called.own_backward:
                raise line.error(f"{called.name} has a backward of its own, so {forward.name} needs one too")
        return backward_of(self._statistics, given, wanted, chunks)


class DerivedSpec(Spec):
    """It has bodies for one set of static arguments, and no function."""

    def __init__(
        self, forward: Spec, name: str, doc: str, parameters: Sequence[Parameter], bodies: Sequence[Body]
    ) -> None:
        self.name, self.doc, self.parameters = name, doc, tuple(parameters)
        self.module, self.line, self.sizes = forward.module, forward.line, forward.sizes
        self.dtype_variables, self.output_count = forward.dtype_variables, len(bodies[0].outputs)
        self.sample_body, self._own_bodies = bodies[0], tuple(bodies)
        self.own_backward, self.calls = None, {}

    def bodies(self, statics: Statics) -> tuple[Body, ...]:
        return self._own_bodies


class BackwardSpec(DerivedSpec):
    """A backward is offered these, in this order, and takes only what it needs:

    the forward's arguments as they were before the call; its sizes; its dtypes; what is saved; and the gradients of
    the `InOut` arguments and of the results.
    """

    saving: Spec  # these three are the derivation's
    saved: tuple[int, ...]
    takes_gradient_of: tuple[str, ...]
    takes: tuple[int, ...]  # the place of each parameter in what is offered
    gives: tuple[int, ...]  # the place of each wanted gradient in its own results, followed by the offered gradients


def has_gradient(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "float" and not all(one.is_narrow for one in choices(tensor.dtype))


def _handed_on(output: Tensor, body: Body, given: Sequence[Tensor]) -> Tensor:
    """The given gradient that a result only copies, as that of y does in `y += x`, or else the result."""
    stages = [stage for stage in body.stages if output in stage.written]
    if len(stages) != 1 or not isinstance(store := stages[0], Store) or output in read_by(body.stages):
        return output
    whole = tuple(loop.var for loop in store.loops), tuple(loop.extent for loop in store.loops), ()
    copied = (one for one in given if one.shape == output.shape and store.value is make("load", *whole[0], payload=one))
    return next(copied, output) if (store.indices, output.shape, store.guards) == whole else output
