"""A left operand that warps copy with `cp.async`: rows that are gathered, or padded as a convolution's are.

Four warps have only a few instructions for each copy, so its address is a row's start plus a shared offset.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from ...analysis.access import padding_of, run_along
from ...analysis.contraction import Contraction
from ...analysis.polynomial import Polynomial
from ...analysis.safety import in_range
from ...codegen.vectors import VectorCode
from ...ir.nodes import Node, flatten, make


@dataclass(frozen=True)
class AsyncLeft:
    mask: Node
    load: Node
    start: Node  # the same load, with the parts of its indices that do not vary along the depth
    offset: Node  # and with the rest


@lru_cache(64)
def async_left(pattern: Contraction) -> AsyncLeft | None:
    """The operand must be copyable."""
    (mask, load), depth = padding_of(pattern.left), pattern.depth
    run = run_along(load, depth.var)
    if load.payload.parts or not (run and run.is_whole(depth.var, 8)) or Polynomial.of(depth.extent).divisor({}) % 8:
        return None
    offsets = [
        Polynomial(
            {atoms: factor for atoms, factor in index.terms.items() if any(depth.var in one.free for one in atoms)}
        )
        for index in map(Polynomial.of, load.args)
    ]
    starts = [(Polynomial.of(index) - offset).node() for index, offset in zip(load.args, offsets)]
    start, offset = (make("load", *at, payload=load.payload) for at in (starts, [one.node() for one in offsets]))
    return None if pattern.row.var in offset.free else AsyncLeft(mask, load, start, offset)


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
