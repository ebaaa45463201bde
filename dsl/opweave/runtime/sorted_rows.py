"""Rows sorted by slot, for a `grouped` argument."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..ir import groups, nodes


@dataclass(eq=False)
class SortedRows:
    """What a call needs of a plan. The buffer has the layout of `ir/groups.py`."""

    _buffer: torch.Tensor
    _num_slots: int
    _capacity: int
    _padded: bool
    _length: int

    def _keys(self, rows: int) -> torch.Tensor:
        """The slot of each of `rows` rows."""
        start = groups.keys_offset(nodes.const(self._capacity), nodes.const(self._num_slots)).payload
        keys = self._buffer[start : start + min(rows, self._capacity)]
        return torch.nn.functional.pad(keys, (0, rows - len(keys)), value=groups.NO_KEY)
