"""Hypothesis strategies for the calls that a spec's types allow."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from hypothesis import strategies as st

from ..analysis.bounds import Facts
from ..ir import nodes
from ..ir.nodes import Node, Symbol, evaluate
from ..ir.parameters import ScalarParameter, StaticParameter, TensorParameter, WidthsParameter
from ..ir.program import Body, Loop, sizes_in
from ..lang.spec import Spec
from .cases import forms_of
from .tensors import LAYOUTS

_FIXED_SIZES = (16, 8, 64, 1, 2, 3, 4, 7, 17, 24, 32, 33, 48, 100, 128, 256, 520, 1024, 2049, 0)
_RUNTIME_SIZES = (5, 1, 2, 3, 8, 15, 16, 17, 33, 70, 129, 300, 600, 0)


@st.composite
def variant_settings(draw: st.DrawFn, spec: Spec, most_work: int) -> dict[str, Any]:
    """Everything that a kernel is specialized on."""
    counts = _count_sizes(spec)
    sizes = {
        symbol: draw(st.integers(1, 4) if symbol in counts else st.sampled_from(_FIXED_SIZES))
        for symbol in spec.sizes
        if not symbol.runtime
    }
    sizes = _fitted(
        spec.sample_bodies, sizes | {symbol: 16 for symbol in spec.sizes if symbol.runtime}, list(sizes), most_work
    )
    settings: dict[str, Any] = {symbol.name: size for symbol, size in sizes.items() if not symbol.runtime}

    # Most callers use one dtype throughout, and only that reaches the tensor cores.
    common = draw(st.sampled_from(("bf16", "f16", "bf16", "f16", "f32")))
    refined = {p.type.dtype for p in spec.parameters if isinstance(p, TensorParameter) and p.type.refinement}
    for variable in (variable for variable in spec.dtype_variables if variable not in refined):
        names = [dtype.name for dtype in variable.choices]
        is_varied = any(dtype.is_narrow for dtype in variable.choices)
        settings[variable.name] = draw(st.sampled_from([common] * 12 * (common in names and not is_varied) + names))

    for parameter in spec.parameters:
        if isinstance(parameter, TensorParameter):
            forms = [
                form for form in forms_of(parameter) if form not in ("given", "plan", "i32") and draw(_sometimes(3))
            ]
            layouts = [layout for layout in LAYOUTS if draw(_sometimes(4 if layout == "transposed" else 10))]
            if words := ["given"] * (parameter.type.optional and "absent" not in forms) + forms + layouts:
                settings[parameter.name] = "+".join(words)
        elif isinstance(parameter, WidthsParameter):
            total, count = (evaluate(size, sizes) for size in (parameter.widths.total, parameter.widths.count))
            step = draw(st.sampled_from((16, 8, 1)))
            cuts = sorted(draw(st.integers(0, total)) // step * step for _ in range(count - 1))
            settings[parameter.name] = tuple(end - start for start, end in zip([0, *cuts], [*cuts, total]))
        elif isinstance(parameter, StaticParameter) and parameter.choices:
            settings[parameter.name] = draw(st.sampled_from(parameter.choices))
    return settings


@st.composite
def runtime_settings(draw: st.DrawFn, spec: Spec, variant: dict[str, Any], most_work: int) -> dict[str, Any]:
    """What may change between calls of one variant."""
    drawn = {symbol: draw(st.sampled_from(_RUNTIME_SIZES)) for symbol in spec.sizes if symbol.runtime}
    fixed = {symbol: variant[symbol.name] for symbol in spec.sizes if not symbol.runtime}
    sizes = _fitted(spec.sample_bodies, fixed | drawn, list(drawn), most_work)
    settings: dict[str, Any] = {symbol.name: sizes[symbol] for symbol in drawn}
    for parameter in spec.parameters:
        if isinstance(parameter, ScalarParameter):
            values = (1.0, 0.5, 2.0, -0.3) if parameter.node.kind == "float" else (1, 0, 2, -3)
            settings[parameter.name] = draw(st.sampled_from(values))
    return settings


def _sometimes(one_in: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([False] * (one_in - 1) + [True])


def _count_sizes(spec: Spec) -> list[Symbol]:
    """Sizes that count slices or the parts of a tuple."""
    counts = [p.widths.count for p in spec.parameters if isinstance(p, WidthsParameter)]
    for kind in (p.type for p in spec.parameters if isinstance(p, TensorParameter)):
        counts += [kind.split_parts] if isinstance(kind.split_parts, Node) else []
        counts += kind.shape if kind.refinement and kind.refinement.kind == "offsets" else ()
    return sizes_in(*counts)


def _work(body: Body, sizes: dict[Symbol, int]) -> int:
    """The evaluator's largest job, the largest tensor, or all the temps, whose elements take it several steps each."""
    boxes = [tensor.shape for tensor in body.tensors]
    for store in body.stores:
        for total in nodes.find("reduce", *store.inputs):
            loops = [loop for loop in store.all_loops if loop.var in total.free] + [Loop(*total.args[:2])]
            boxes.append(tuple(Facts().within(*store.all_loops).ceiling(loop.extent) or nodes.ONE for loop in loops))
    counts = [prod(max(1, evaluate(size, sizes)) for size in box) for box in boxes]
    return max(*counts, 8 * sum(count for count, tensor in zip(counts, body.tensors) if tensor.role == "temp"))


def _fitted(bodies: Sequence[Body], sizes: dict[Symbol, int], free: list[Symbol], most_work: int) -> dict[Symbol, int]:
    """Change the free sizes until the work is bounded and, where one size can do it, the requirements hold."""
    while max(_work(body, sizes) for body in bodies) > most_work and (large := [one for one in free if sizes[one] > 4]):
        sizes[max(large, key=lambda symbol: sizes[symbol])] //= 2
    unique = [(one, one.refinement) for one in bodies[0].tensors if one.refinement and one.refinement.is_unique]
    conditions = [
        nodes.make("le", nodes.mul(*one.shape), promise.limit) for one, promise in unique if not promise.has_none
    ]
    for condition in (*(requirement.condition for requirement in bodies[0].requirements), *conditions):
        symbols = sizes_in(condition)
        others = {symbol: sum(sizes[other] for other in symbols if other is not symbol) for symbol in symbols}
        changes = [{symbol: others[symbol]} for symbol in reversed(symbols) if symbol in free]
        sizes |= next((change for change in [{}, *changes] if evaluate(condition, sizes | change)), {})
    return sizes
