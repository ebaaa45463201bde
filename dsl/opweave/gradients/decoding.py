"""Another body for a backward, which decodes a quantized matrix into scratch ahead of its product.

A backward reads such a matrix along its other axis, where warpgroups cannot decode it in their registers. With many
rows, one more pass over it costs less. A stack of matrices is left as it is, since a call may use few of them.
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.exactness import stored_dtype
from ..ir import nodes
from ..ir.dtypes import choices
from ..ir.nodes import Node, find, flatten, substitute
from ..ir.program import Body, Loop, Store, tensors_read
from ..transforms.editing import over
from .products import operands_dtype
from .stages import Stages


def with_decoded_operands(body: Body) -> Body | None:
    stages = Stages({tensor.name for tensor in body.tensors})
    for stage in body.stages:
        stages.all.append(_reading_scratch(stage, stages) if isinstance(stage, Store) else stage)
    temps = [tensor for stage in stages.all for tensor in stage.written if tensor not in body.tensors]
    return replace(body, tensors=(*body.tensors, *temps), stages=tuple(stages.all)) if temps else None


def _reading_scratch(store: Store, stages: Stages) -> Store:
    for total in filter(operands_dtype, find("reduce", store.value)):
        for factor in flatten(total.args[2], "mul"):
            loops = [Loop(*total.args[:2]), *(loop for loop in store.loops if loop.var in factor.free)]
            is_matrix = len(loops) == len(factor.free) == 2 and all(nodes.is_fixed(loop.extent) for loop in loops)
            if is_matrix and _decodes_arguments(factor) and (dtype := stored_dtype(factor)):
                temp = stages.temp("decoded", dtype, [loop.extent for loop in loops])
                stages.add(decoding := over(store, loops, factor, temp))
                store = replace(store, value=substitute(store.value, {factor: decoding.target}))
    return store


def _decodes_arguments(factor: Node) -> bool:
    tensors = list(tensors_read(factor))
    has_codes = find("field", factor) or any(one.is_narrow for tensor in tensors for one in choices(tensor.dtype))
    return factor.op == "cast" and bool(has_codes) and all(one.role == "in" and not one.refinement for one in tensors)
