"""A sum of scaled sums over blocks becomes one sum, whose kernel finds the blocks again.

sum(xs[t, g] * ws[n // 128, g] * sum(x[t, g * 128 + k] * w[n, g * 128 + k] for k) for g)
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.blocks import block_scales
from ..analysis.chain import has_nested_reductions
from ..analysis.factors import factors
from ..codegen.target import Target
from ..ir.nodes import Node, find, make, mul, rewriter
from ..ir.program import Body, Store
from .editing import Editor, each_store
from .merged_loops import as_one_product, final_pattern


def join_block_sums(body: Body, target: Target) -> Body:
    def rewrite(store: Store, _: Editor) -> Store:
        if not has_nested_reductions(store):
            return store
        joined = replace(store, value=rewriter(_with_scales_inside)(store.value))
        found = as_one_product(joined) if joined != store else None
        pattern = found and final_pattern(found[0], target)
        return joined if pattern and block_scales(pattern) else store

    return each_store(body, rewrite)


def _with_scales_inside(node: Node, args: tuple[Node, ...]) -> Node | None:
    if (node.op, node.payload, node.kind) != ("reduce", "sum", "float"):
        return None
    scales = [one for one in factors(args[2]) if not find("reduce", one)]
    sums = [one for one in factors(args[2]) if one not in scales]
    if not scales or len(sums) != 1 or (sums[0].op, sums[0].payload) != ("reduce", "sum"):
        return None
    inner = make("reduce", *sums[0].args[:2], mul(sums[0].args[2], *scales), payload="sum")
    return make("reduce", *args[:2], inner, payload="sum")
