"""The batch that a host's LoRA layers are running."""

from contextlib import AbstractContextManager, nullcontext

from ...runtime.op import batch_invariant
from ...runtime.routing import Plan
from ...runtime.sorted_rows import SortedRows
from .handles import handle_for


class Batch:
    rows: SortedRows

    def __init__(self, is_invariant: bool) -> None:
        self.is_invariant = is_invariant
        # A graph that is captured while this is set has no LoRA kernels.
        self.is_base_only = False
        self.handle = handle_for(self)

    def follow(self, plan: Plan) -> None:
        """Hosts pad and cut x without telling, so this view of the plan fits a call of any length."""
        self.rows = SortedRows(plan._buffer, plan.num_slots, plan.capacity, _padded=True, _length=0)

    def mode(self) -> AbstractContextManager[None]:
        return batch_invariant() if self.is_invariant else nullcontext()
