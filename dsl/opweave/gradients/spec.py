"""The spec of a backward, which is an ordinary op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from ..ir.dtypes import choices
from ..ir.parameters import Parameter, TensorParameter, TensorType
from ..ir.program import Body, Tensor, tensors_read
from ..lang.spec import Spec, Statics
from .backward import backward_of


class BackwardSpec(Spec):
    """It takes the forward's arguments as they were before the call, then the gradients of `InOut` ones and of results.

    `results` says which of the forward's have a gradient, and `wanted` names the arguments that need one.
    """

    def __init__(self, forward: Spec, statics: Statics, results: Sequence[bool], wanted: Sequence[str]) -> None:
        body = forward.bodies(statics)[0]
        names = {tensor.name: tensor for tensor in body.tensors}
        taken = {*names, *(parameter.name for parameter in forward.parameters)}
        written = [one for one in body.tensors if one.role == "inout" and has_gradient(one)]
        given = {
            one: Tensor(_free_name(f"{one.name}_gradient", taken), one.dtype, one.shape, "in")
            for one in (*written, *compress(body.outputs, results))
        }
        self._body = backward_of(body, given, [names[name] for name in wanted])
        self.takes_gradient_of = tuple(one.name for one in written)
        self.reads = {one.name for stage in self._body.stages for one in tensors_read(*stage.inputs)}
        self.name, self.doc = f"{forward.name}_backward", f"The gradients of {', '.join(wanted)} in {forward.name}."
        self.module, self.line, self.sizes = forward.module, forward.line, forward.sizes
        self.dtype_variables, self.output_count, self.sample_body = forward.dtype_variables, len(wanted), self._body
        self.parameters = (
            *map(_as_read, forward.parameters),
            *(TensorParameter(one.name, TensorType(one.dtype, one.shape), False) for one in given.values()),
        )

    def bodies(self, statics: Statics) -> tuple[Body, ...]:
        return (self._body,)


def has_gradient(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "float" and not all(one.is_narrow for one in choices(tensor.dtype))


def _free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "2"
    taken.add(name)
    return name


def _as_read(parameter: Parameter) -> Parameter:
    return replace(parameter, written=False) if isinstance(parameter, TensorParameter) else parameter
