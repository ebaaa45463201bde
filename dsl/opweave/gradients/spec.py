"""The specs that train an op: a forward that also returns what is saved, and a backward. Both are ordinary ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from ..ir.dtypes import choices
from ..ir.parameters import Parameter, TensorParameter, TensorType
from ..ir.program import Body, Tensor
from ..lang.spec import Spec, Statics
from .backward import Backward, backward_of
from .decoding import with_decoded_operands
from .saving import read_by, saving_bodies
from .stages import Stages
from .statistics import with_statistics


class Derivation:
    """For one set of static arguments. `wanted` names the arguments that need a gradient.

    `saving` takes the forward's arguments, and returns its results and then some temps. `saved` says which of all
    those a backward takes. Raises SpecError with the line that it cannot derive.
    """

    def __init__(self, forward: Spec, statics: Statics, wanted: Sequence[str]) -> None:
        body, *others = forward.bodies(statics)
        self._forward, self._wanted = forward, wanted
        self._names = Stages({one.name for one in (*body.tensors, *forward.parameters)})
        self._statistics = with_statistics(body, self._names.free_name)
        self._written = [one for one in body.tensors if one.role == "inout" and has_gradient(one)]
        self._gradients = {
            one: Tensor(self._names.free_name(f"{one.name}_gradient"), one.dtype, one.shape, "in")
            for one in (*self._written, *body.outputs)
        }
        self._whole = tuple(map(has_gradient, body.outputs))
        self._backwards = {self._whole: self._derived(self._whole)}
        self._saved = self._backwards[self._whole].worth_saving
        returned = [*body.outputs, *(one for one in self._saved if one.role == "temp")]
        self.saved = tuple(map(returned.index, self._saved))
        self.saving = forward
        if len(returned) > len(body.outputs):
            bodies = saving_bodies(self._statistics, others, self._saved)
            doc = f"{forward.name}, which also returns what its backward takes."
            self.saving = DerivedSpec(forward, "saving", doc, forward.parameters, bodies)

    def backward(self, results: Sequence[bool] | None = None) -> BackwardSpec:
        """`results` says which of the forward's have a gradient; by default, all that can."""
        results = self._whole if results is None else tuple(results)
        backward = self._backwards.get(results) or self._derived(results)
        inputs, body = (*self._saved, *backward.given), backward.body(self._saved)
        added = (TensorParameter(one.name, TensorType(one.dtype, one.shape), False) for one in inputs)
        spec = BackwardSpec(
            self._forward,
            "backward",
            f"The gradients of {', '.join(self._wanted)} in {self._forward.name}.",
            (*map(_as_read, self._forward.parameters), *added),
            [body, *filter(None, [with_decoded_operands(body)])],
        )
        spec.takes_gradient_of = tuple(one.name for one in self._written)
        return spec

    def _derived(self, results: Sequence[bool]) -> Backward:
        body = self._statistics.body
        given = {one: self._gradients[one] for one in (*self._written, *compress(body.outputs, results))}
        tensors = {tensor.name: tensor for tensor in body.tensors}
        return backward_of(self._statistics, given, [tensors[name] for name in self._wanted])


class DerivedSpec(Spec):
    """It has bodies for one set of static arguments, and no function."""

    def __init__(
        self, forward: Spec, suffix: str, doc: str, parameters: Sequence[Parameter], bodies: Sequence[Body]
    ) -> None:
        self.name, self.doc, self.parameters = f"{forward.name}_{suffix}", doc, tuple(parameters)
        self.module, self.line, self.sizes = forward.module, forward.line, forward.sizes
        self.dtype_variables, self.output_count = forward.dtype_variables, len(bodies[0].outputs)
        self.sample_body, self._own_bodies = bodies[0], tuple(bodies)

    def bodies(self, statics: Statics) -> tuple[Body, ...]:
        return self._own_bodies


class BackwardSpec(DerivedSpec):
    """It takes the forward's arguments as they were before the call, then what is saved, and then the gradients of
    `InOut` arguments and of results."""

    takes_gradient_of: tuple[str, ...]  # those arguments

    @property
    def reads(self) -> set[str]:
        return {one.name for body in self._own_bodies for one in read_by(body.stages)}


def has_gradient(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "float" and not all(one.is_narrow for one in choices(tensor.dtype))


def _as_read(parameter: Parameter) -> Parameter:
    return replace(parameter, written=False) if isinstance(parameter, TensorParameter) else parameter
