"""The passes, in their order. None adds a rounding, and none depends on a run-time size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ..codegen.target import Target
from ..ir.program import Body, Numbered
from .block_sums import join_block_sums
from .codes import multiply_codes
from .collisions import separate_collisions
from .copies import skip_copies
from .epilogues import inline_products, reduce_in_epilogues
from .fills import fold_fills
from .groups import split_at_groups, sum_groups
from .keyed_sums import sum_by_key
from .left_operands import inline_left_operands
from .long_sums import split_long_reductions
from .merged_loops import merge_loops
from .merged_tensors import merge_tensor_axes
from .recurrences import find_points, store_ahead_of_steps
from .reductions import store_reductions
from .repeats import share_reductions
from .segments import split_at_segments
from .softmax import spell_softmax
from .unread import drop_unread_temps

Pass = Callable[[Body, Target], Body]
PASSES: tuple[Pass, ...] = (
    drop_unread_temps,
    store_ahead_of_steps,
    sum_groups,
    sum_by_key,
    fold_fills,
    skip_copies,
    spell_softmax,
    share_reductions,
    split_at_groups,
    join_block_sums,
    inline_products,
    reduce_in_epilogues,
    store_reductions,
    split_at_segments,
    inline_left_operands,
    merge_loops,
    merge_tensor_axes,
    split_long_reductions,
    separate_collisions,
    find_points,
)
_NUMBER_STEP = 1000  # more than a body has stages


def transformed(body: Body, target: Target) -> Body:
    """Tuning tables know a stage by its number: its place after `multiply_codes`, if no later pass has changed it.

    What passes make of stage n is numbered n + 1000, n + 2000 and so on, so no config reaches a kernel that it was
    not tuned for.
    """
    body = multiply_codes(body, target)
    first = [
        replace(stage, number=at) if isinstance(stage, Numbered) else stage for at, stage in enumerate(body.stages)
    ]
    body = replace(body, stages=tuple(first))
    for run in PASSES:
        body = run(body, target)
    made: Counter[int] = Counter()
    stages = list(body.stages)
    for at, stage in enumerate(stages):
        if isinstance(stage, Numbered) and stage != first[stage.number]:
            made[stage.number] += 1
            stages[at] = replace(stage, number=stage.number + _NUMBER_STEP * made[stage.number])
    return replace(body, stages=tuple(stages))


def is_reshaped(body: Body) -> bool:
    """Whether a table from before these passes may name kernels that the body no longer has."""
    return any(isinstance(stage, Numbered) and stage.number != at for at, stage in enumerate(body.stages))
