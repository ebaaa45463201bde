"""Editing a built-in spec changes what its kernel computes."""

import runpy

import pytest
import torch

from helpers import ROOT, add_lora_oracle, assert_exact, indices, lora_inputs

EDITS = {
    "sign": ("y[t, n] += expanded(", "y[t, n] -= expanded(", lambda x, a, b: (x, a, -b)),
    "index": (
        "x[t, k] * a[l, s * R + r, k]",
        "x[t, K - 1 - k] * a[l, s * R + r, k]",
        lambda x, a, b: (x.flip(1), a, b),
    ),
    "slot": (
        "b[l, n, r] for r in span(ranks[l, s]",
        "b[L - 1 - l, n, r] for r in span(ranks[l, s]",
        lambda x, a, b: (x, a, b.flip(0)),
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_result_follows_an_edit(device, edit, tmp_path):
    old, new, equivalent = EDITS[edit]
    source = (ROOT / "dsl/opweave/ops/lora.py").read_text()
    assert source.count(old) == 1
    (tmp_path / "edited.py").write_text(source.replace(old, new).replace("from .. import", "from opweave import"))
    edited = runpy.run_path(str(tmp_path / "edited.py"))["add_lora"]

    (y, x, a, b), slots = lora_inputs(device), indices([0, 1, 2, 3, -1, 0, 1, 2], device)
    expected = add_lora_oracle(y, *equivalent(x, a, b), slots)
    assert not torch.equal(expected, add_lora_oracle(y, x, a, b, slots))
    edited(y, x, a, b, slots, (256,))
    assert_exact(y, expected)
