"""The passes, in their order. None adds a rounding, and none depends on a run-time size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ..ir.program import Body, Store
from .codes import multiply_codes
from .collisions import separate_collisions
from .fills import fold_fills
from .groups import sum_groups
from .long_sums import split_long_reductions
from .merged_loops import merge_loops
from .merged_tensors import merge_tensor_axes
from .reductions import store_reductions

Pass = Callable[[Body], Body]
PASSES: tuple[Pass, ...] = (sum_groups, fold_fills, store_reductions, merge_loops, merge_tensor_axes)
# These add work in return for threads, and a CPU has enough of those without them.
SPREADING_PASSES: tuple[Pass, ...] = (split_long_reductions, separate_collisions)
_NUMBER_STEP = 1000  # more than a body has stages


def transformed(body: Body, *, wants_threads: bool) -> Body:
    """Tuning tables know a stage by its number: its place after `multiply_codes`, if no later pass has changed it.

    What passes make of stage n is numbered n + 1000, n + 2000 and so on, so no config reaches a kernel that it was
    not tuned for.
    """
    body = multiply_codes(body)
    first = [replace(stage, number=at) if isinstance(stage, Store) else stage for at, stage in enumerate(body.stages)]
    body = replace(body, stages=tuple(first))
    for run in (*PASSES, *SPREADING_PASSES * wants_threads):
        body = run(body)
    made: Counter[int] = Counter()
    stages = list(body.stages)
    for at, stage in enumerate(stages):
        if isinstance(stage, Store) and stage != first[stage.number]:
            made[stage.number] += 1
            stages[at] = replace(stage, number=stage.number + _NUMBER_STEP * made[stage.number])
    return replace(body, stages=tuple(stages))


def is_reshaped(body: Body) -> bool:
    """Whether a table from before these passes may name kernels that the body no longer has."""
    return any(isinstance(stage, Store) and stage.number != at for at, stage in enumerate(body.stages))
