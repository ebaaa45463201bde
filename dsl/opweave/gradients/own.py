"""A backward that the user has written, in the place of the derived one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ..ir.program import Body, Tensor
from ..lang.spec import Spec, Statics
from .saving import needed_for, read_by


@dataclass(frozen=True)
class OwnBackward:
    traced: Body
    worth_saving: list[Tensor]  # the forward's results and temps that it reads
    tapes: tuple[Tensor, ...] = ()

    def body(self, saved: Collection[Tensor]) -> Body:
        """A kernel takes its arguments' addresses in the order of the parameters, so the inputs come first."""
        return replace(self.traced, tensors=tuple(sorted(self.traced.tensors, key=lambda one: one.role != "in")))


def own_backward(
    forward: Spec, statics: Statics, given: Sequence[Tensor], absent: Sequence[Tensor], wanted: Sequence[Tensor]
) -> OwnBackward:
    """`given` and `absent` are the gradients of the forward's results. The absent ones read as zero."""
    traced, gradients = forward.traced_backward(statics, given, absent)
    assert forward.own_backward
    for tensor in wanted:
        if tensor.name not in gradients:
            raise forward.own_backward.line.error(
                f"{tensor.name} needs a gradient, and the backward of {forward.name} returns none for it"
            )
    outputs = tuple(gradients[tensor.name] for tensor in wanted)
    for output in outputs:
        output.role = "in" if output.role == "in" else "out"
    read = {one.name for one in read_by(needed_for(outputs, traced.stages)) if one.role == "in"}
    left = [one for one in forward.bodies(statics)[0].tensors if one.role in ("temp", "out") and one.name in read]
    return OwnBackward(replace(traced, outputs=outputs), left)
