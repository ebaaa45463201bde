"""The hooks of a left operand that warps copy with `cp.async`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...analysis.async_left import AsyncLeft
from ...analysis.safety import in_range
from ...codegen.vectors import VectorCode
from ...ir.nodes import flatten


def async_left_hooks(left: AsyncLeft, new_code: Callable[[], VectorCode], common: str, depth: str) -> Iterator[str]:
    function = new_code().function
    function.line("return {} + ({});".format(*function.element(left.start)))
    yield function.render(f"const Operand* left_start({common}, const Row& row)")
    function = (code := new_code()).function
    function.line(f"return {function.element(code.at_base(left.offset))[1]};")
    yield function.render(f"i64 left_offset({common}, int {depth})")
    function = (code := new_code()).function
    load = code.at_base(left.load)
    tests = dict.fromkeys([*flatten(code.at_base(left.mask), "and"), *in_range(load.payload, load.args)])
    known = [
        *(f"({live})" for live in function.liveness(load)),
        *(function.value(test) for test in tests if not function.facts.proves(test)),
    ]
    function.line(f"return {' & '.join(known)};  // && would branch")
    yield function.render(f"bool has_left({common}, const Row& row, int {depth})")
