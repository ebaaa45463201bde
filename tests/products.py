"""Dense products as users would write them, and configs that between them take every path of the warpgroup form."""

from dataclasses import replace

import opweave as ow
from opweave.schedules.warpgroup_block import WarpgroupConfig

B, M, K, N = ow.Size(runtime=True, example=3), ow.Size(runtime=True), ow.Size(example=4096), ow.Size(example=4096)
F = ow.DType()

CONFIGS = [
    WarpgroupConfig(rows=8, warpgroups=1, panels=1, depth=256, stages=2, split=1, share=1, side_warps=7),
    WarpgroupConfig(rows=16, warpgroups=2, panels=1, depth=64, stages=5, split=8, share=1, side_warps=3),
    WarpgroupConfig(rows=32, warpgroups=1, panels=2, depth=128, stages=3, split=1, share=4, side_warps=4),
    WarpgroupConfig(
        rows=64, warpgroups=1, panels=1, depth=64, stages=4, split=2, share=2, stack=2, side_warps=7, side_ahead=128
    ),
    WarpgroupConfig(
        rows=64, warpgroups=1, panels=2, depth=64, stages=6, split=1, share=1, stack=2, side_warps=11, side_ahead=128
    ),
    WarpgroupConfig(rows=128, warpgroups=2, panels=2, depth=64, stages=3, split=4, share=1, side_warps=3),
    WarpgroupConfig(
        rows=256, warpgroups=2, panels=1, depth=64, stages=3, split=1, share=2, side_warps=3, side_ahead=256
    ),
]
ADDING_CONFIGS = [
    WarpgroupConfig(rows=256, warpgroups=2, panels=1, depth=64, stages=3, split=1, share=2, side_warps=3),
    WarpgroupConfig(rows=128, warpgroups=2, panels=2, depth=64, stages=3, split=1, share=1, stack=2, side_warps=3),
    WarpgroupConfig(rows=128, warpgroups=1, panels=2, depth=64, stages=4, split=1, share=1, side_warps=7),
]
PLAIN_CONFIGS = [replace(config, side_warps=0, side_ahead=0) for config in CONFIGS]


def named(config):
    return "-".join(map(str, vars(config).values()))


@ow.op
def matmul(a: ow.In = F[M, K], b: ow.In = F[K, N]):
    c = ow.empty(F[M, N])
    for m, n in ow.grid(M, N):
        c[m, n] = ow.sum(a[m, k] * b[k, n] for k in ow.span(K))
    return c


@ow.op
def gated(y: ow.InOut = F[M, N], gate: ow.In = F[M, K], up: ow.In = F[M, K], weight: ow.In = F[N, K]):
    for m, n in ow.grid(M, N):
        y[m, n] += 2 * ow.sum(ow.cast(F, ow.maximum(gate[m, k], 0) * up[m, k]) * weight[n, k] for k in ow.span(K))


@ow.op
def batched(a: ow.In = F[B, M, K], b: ow.In = F[B, N, K]):
    c = ow.empty(ow.f32[B, M, N])
    for i, m, n in ow.grid(B, M, N):
        c[i, m, n] = ow.sum(a[i, m, k] * b[i, n, k] for k in ow.span(K))
    return c
