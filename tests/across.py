"""Products whose operands lie across their depth, as in a weight's gradient, with and without a key on that depth."""

import torch

import opweave as ow
from helpers import integers
from opweave import In, grid, span

T, L = ow.Size(runtime=True), ow.Size(runtime=True)
N, K, TOP, F = ow.Size(), ow.Size(), ow.Size(), ow.DType()


@ow.op
def outer_sum(dy: In = F[T, N], x: In = F[T, K]):
    dw = ow.empty(F[N, K])
    for n, k in grid(N, K):
        dw[n, k] = ow.sum(dy[t, n] * x[t, k] for t in span(T))
    return dw


@ow.op
def added_by_key(dy: In = F[T, TOP, N], x: In = F[T, K], ids: In = ow.index(L, none=-1)[T, TOP], slots: ow.Int = L):
    sums, dw = ow.zeros(ow.f32[L, N, K]), ow.empty(F[L, N, K])
    for t, j, n, k in grid(T, TOP, N, K):
        with ow.when(ids[t, j] >= 0):
            sums[ids[t, j], n, k] += dy[t, j, n] * x[t, k]
    for l, n, k in grid(L, N, K):
        dw[l, n, k] = sums[l, n, k]
    return dw


@ow.op
def masked_by_key(dy: In = F[T, TOP, N], x: In = F[T, K], ids: In = ow.i32[T, TOP], slots: ow.Int = L):
    dw = ow.empty(F[L, N, K])
    for l, n, k in grid(L, N, K):
        dw[l, n, k] = ow.sum(ow.where(ids[t, j] == l, dy[t, j, n] * x[t, k], 0) for t, j in grid(T, TOP))
    return dw


@ow.op
def added_by_segment(
    dy: In = F[T, N], x: In = F[T, K], starts: In = ow.offsets(T)[L + 1], dw: ow.InOut = ow.f32[L, N, K]
):
    for l, t in ow.ragged(starts):
        for n, k in grid(N, K):
            dw[l, n, k] += dy[t, n] * x[t, k]


def keyed_inputs(device, tokens, outputs, inputs):
    """One key has most of the rows and one has none. Rows without a key hold NaN."""
    ids = torch.tensor([-1, 0, 0, 0, 0, 1, 3, 4], dtype=torch.int32)[torch.randint(8, (tokens, 2))]
    dy = integers(outputs, 2 * tokens).T.reshape(tokens, 2, outputs).contiguous()
    dy[ids < 0] = torch.nan
    return [dy.to(device), integers(inputs, tokens, device=device).T.contiguous(), ids.to(device), 5]


def keyed_oracle(dy, x, ids, slots):
    chosen = ids.cpu()[..., None] == torch.arange(slots)
    return torch.einsum("tjl,tjn,tk->lnk", chosen.double(), dy.cpu().double().nan_to_num(), x.cpu().double())
