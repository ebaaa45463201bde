"""Chains that are not the built-in one, and configs that cover each path of the skeletons."""

import opweave as ow
from opweave.schedules.chain.cpu import ChainCpuConfig
from opweave.schedules.chain.warpgroups import ChainWarpgroupsConfig
from opweave.schedules.chain.warps import ChainWarpsConfig

M, J = ow.Size(runtime=True, example=70), ow.Size(runtime=True, example=300)
K, N, F = ow.Size(example=40), ow.Size(example=24), ow.DType()
GIVEN = {"key": "given", "value": "given", "cos_cache": "given", "sin_cache": "given"}

CPU_CONFIGS = [ChainCpuConfig(1, 16), ChainCpuConfig(32, 128)]
SMALL_WARP_CONFIGS = [ChainWarpsConfig(1, 2, 32, 3, 4), ChainWarpsConfig(2, 1, 32, 1, 1)]
WARP_CONFIGS = [ChainWarpsConfig(1, 8, 128, 3, 1), ChainWarpsConfig(2, 2, 64, 6, 2), ChainWarpsConfig(8, 1, 128, 2, 1)]
WARPGROUP_CONFIGS = [
    ChainWarpgroupsConfig(128, 2, 2, True),
    ChainWarpgroupsConfig(64, 4, 1, False),
    ChainWarpgroupsConfig(96, 3, 1, True),
    ChainWarpgroupsConfig(160, 2, 2, False),
    ChainWarpgroupsConfig(64, 4, 2, True, 3),
    ChainWarpgroupsConfig(64, 2, 1, False, 3),
]


@ow.op
def perceptron(x: ow.In = F[M, K], up: ow.In = F[J, K], down: ow.In = F[J, N], y: ow.InOut = F[M, N]):
    """No softmax, no batch, and an epilogue that reads."""
    for m, n in ow.grid(M, N):
        y[m, n] += ow.sum(
            ow.cast(F, ow.maximum(ow.sum(x[m, k] * up[j, k] for k in ow.span(K)), 0)) * down[j, n] for j in ow.span(J)
        )


@ow.op
def banded(q: ow.In = F[M, K], keys: ow.In = F[J, K], values: ow.In = F[J, N], ends: ow.In = ow.extent(J)[M]):
    """Each row has bounds of its own, in no order. The loops and factors are in another order than usual."""
    out = ow.empty(ow.f32[M, N])
    for n, m in ow.grid(N, M):
        weights = ow.softmax(lambda j: ow.sum(keys[j, k] * q[m, k] for k in ow.span(K)) / 4, ends[m] // 3, ends[m])
        out[m, n] = ow.sum(values[j, n] * ow.cast(F, p) for j, p in weights)
    return out


@ow.op
def quantized_cache(
    q: ow.In = F[M, K], keys: ow.In = ow.e4m3[J, K], values: ow.In = ow.i8[J, N], scales: ow.In = ow.f32[J, 2]
):
    out = ow.empty(F[M, N])
    for m, n in ow.grid(M, N):
        weights = ow.softmax(lambda j: scales[j, 0] * ow.sum(q[m, k] * keys[j, k] for k in ow.span(K)), J, sink=1)
        out[m, n] = ow.sum(ow.cast(F, p) * ow.cast(F, values[j, n] * scales[j, 1]) for j, p in weights)
    return out


B, PAGES, SLOTS = (ow.Size(runtime=True, example=count) for count in (3, 20, 6))
CODE, HEADS = ow.DType(ow.i8, ow.e4m3), ow.Size(example=4)


@ow.op
def scaled_by_token(
    q: ow.In = F[B, HEADS, K], keys: ow.In = CODE[PAGES, 16, K], values: ow.In = CODE[PAGES, 16, N],
    scales: ow.In = ow.f32[PAGES, 16, 2], by_column: ow.In = ow.f32[N], table: ow.In = ow.index(PAGES)[B, SLOTS],
    lengths: ow.In = ow.extent(16 * SLOTS)[B],
):  # fmt: skip
    """It decodes the cache first, and puts the softmax's scale inside the sum."""
    out = ow.empty(F[B, HEADS, N])
    for b, h, n in ow.grid(B, HEADS, N):

        def real(cache, j, i, which, more=1):
            return ow.cast(F, cache[table[b, j // 16], j % 16, i] * scales[table[b, j // 16], j % 16, which] * more)

        weights = ow.softmax(lambda j: ow.sum(q[b, h, k] * 0.003 * real(keys, j, k, 0) for k in ow.span(K)), lengths[b])
        out[b, h, n] = ow.sum(ow.cast(F, p) * real(values, j, n, 1, by_column[n]) for j, p in weights)
    return out


@ow.op
def listed_keys(
    q: ow.In = F[B, HEADS, K], cache: ow.In = F[PAGES, K], slots: ow.In = ow.index(PAGES)[J],
    starts: ow.In = ow.offsets(J)[B + 1],
):  # fmt: skip
    """The sequences' slots lie end to end in one list, so only its bounds tell the sequences apart."""
    out = ow.empty(F[B, HEADS, K])
    for b, h, n in ow.grid(B, HEADS, K):
        weights = ow.softmax(
            lambda j: ow.sum(q[b, h, k] * cache[slots[j], k] for k in ow.span(K)), starts[b], starts[b + 1]
        )
        out[b, h, n] = ow.sum(ow.cast(F, p) * cache[slots[j], n] for j, p in weights)
    return out
