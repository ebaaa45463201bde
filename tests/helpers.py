"""Data on which results are exact, and oracles that share no code with the specs."""

import itertools
import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
UPSTREAM = Path(os.environ.get("OPWEAVE_UPSTREAM", ROOT.parent / "shared/upstream"))


def slow_unless(is_quick, *values):
    return pytest.param(*values, marks=[] if is_quick else [pytest.mark.slow])


def integers(*shape, device="cpu", dtype=torch.bfloat16):
    """Signed and sparse, so that sums of hundreds of products stay exact in bf16."""
    values = torch.randint(-1, 2, shape)
    return (values * (torch.rand(shape) < min(1.0, 24 / max(shape[-1], 1)) ** 0.5)).to(device, dtype)


def indices(values, device="cpu", dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def assert_exact(got, expected):
    torch.testing.assert_close(got.cpu().double(), expected.cpu().double(), rtol=0, atol=0, equal_nan=True)


def wide(*tensors):
    return [tensor.cpu().double() for tensor in tensors]


def add_lora_oracle(y, x, a, b, slots, slices=None, ranks=None, scales=None):
    y, x, a, b = wide(y, x, a, b)
    y, pool_rank, edges = y.clone(), b.shape[2], [0, *itertools.accumulate(slices or [b.shape[1]])]
    for slot in set(slots.tolist()) - {-1}:
        rows = (slots.cpu() == slot).nonzero().flatten()
        for s, (start, end) in enumerate(itertools.pairwise(edges)):
            rank, scale = (
                default if table is None else (table[slot] if table.dim() == 1 else table[slot, s]).item()
                for table, default in ((ranks, pool_rank), (scales, 1))
            )
            h = scale * x[rows] @ a[slot, s * pool_rank : s * pool_rank + rank].T
            y[rows, start:end] += h @ b[slot, start:end, :rank].T
    return y


def lora_linear_oracle(x, weight, a, b, slots, slices=None, *, ranks=None, scales=None, **vectors):
    """PEFT's order: the scaled bias of B joins the delta, DoRA scales both products, and the base bias comes last."""
    x, weight = wide(x, weight)
    slices, vectors = slices or [len(weight)], dict(zip(vectors, wide(*vectors.values())))
    y = add_lora_oracle(x @ weight.T, x, a, b, slots, slices, ranks, scales)

    def by_column(table, slot):
        values = torch.ones(len(slices)) if table is None else table[slot].cpu().expand(len(slices))
        return values.double().repeat_interleave(torch.tensor(slices))

    for row, slot in enumerate(slots.tolist()):
        if slot != -1:
            adapted = y[row].clone()
            if "lora_bias" in vectors:
                adapted += by_column(scales, slot) * vectors["lora_bias"][slot]
            if "column_scales" in vectors:
                adapted *= vectors["column_scales"][slot]
            y[row] = torch.where(by_column(ranks, slot) > 0, adapted, y[row])
    return y + vectors.get("bias", 0)


def shrink_oracle(x, a, out, slots, scaling):
    x, a, out = wide(x, a, out)
    out = out.clone()
    for row, slot in enumerate(slots.tolist()):
        out[row, : a.shape[1]] = 0 if slot == -1 else scaling * (a[slot] @ x[row])
    return out


def expand_oracle(h, b, out, slots, start, add):
    h, b, out = wide(h, b, out)
    out, width = out.clone(), min(b.shape[1], out.shape[1])
    for row, slot in enumerate(slots.tolist()):
        if slot != -1:
            delta = b[slot, :width] @ h[row]
            out[row, start : start + width] = delta + (out[row, start : start + width] if add else 0)
    return out


def sgemm_a_oracle(x, a, slots, lengths, ranks, scales, slices):
    x, a = wide(x, a)
    out = x.new_zeros(len(x), a.shape[1])
    for row, slot in enumerate(slots.cpu().repeat_interleave(lengths.cpu()).tolist()):
        used = slices * int(ranks[slot])
        out[row, :used] = float(scales[slot]) * (a[slot, :used] @ x[row])
    return out


def sgemm_b_oracle(h, b, slots, lengths, ranks, offsets, out):
    h, b, out = wide(h, b, out)
    out = out.clone()
    for row, slot in enumerate(slots.cpu().repeat_interleave(lengths.cpu()).tolist()):
        rank = int(ranks[slot])
        for s, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
            out[row, start:end] += b[slot, start:end, :rank] @ h[row, s * rank : (s + 1) * rank]
    return out


def lora_inputs(device, tokens=8, slots=4, width=256, rank=16):
    """y, x, a and b."""
    shapes = (tokens, 256), (tokens, width), (slots, rank, width), (slots, 256, rank)
    return [integers(*shape, device=device) for shape in shapes]


def linear_inputs(device, tokens, width=200, slices=(72, 56), rank=16, slots=4, dtype=torch.bfloat16):
    """x, weight, a, b and each row's slot. The last slot is all NaN, and no row uses it."""
    columns = sum(slices)
    shapes = (tokens, width), (columns, width), (slots, len(slices) * rank, width), (slots, columns, rank)
    x, weight, a, b = (integers(*shape, device=device, dtype=dtype) for shape in shapes)
    a[-1] = b[-1] = torch.nan
    return x, weight, a, b, torch.randint(-1, slots - 1, (tokens,), device=device)


def every_option(device, slices, slots=4, rank=16):
    """Small enough that sums stay exact in bf16."""
    ranks = torch.randint(0, rank // 4, (slots, len(slices)), device=device)
    ranks[0, 0], ranks[1, -1] = rank // 2 + 1, 0
    return {
        "bias": integers(sum(slices), device=device),
        "ranks": ranks,
        "scales": torch.randint(0, 2, (slots, len(slices)), device=device) * 2.0 - 1,
        "column_scales": 2.0 ** torch.randint(-1, 2, (slots, sum(slices)), device=device),
        "lora_bias": integers(slots, sum(slices), device=device),
    }
