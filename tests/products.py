"""Dense products as users would write them, and configs that between them take every path of the warpgroup form."""

from dataclasses import replace

import opweave as ow
from opweave.codegen.target import TARGETS
from opweave.runtime.op import program_for
from opweave.schedules.choices import Choice
from opweave.schedules.contraction.warpgroup_block import WarpgroupConfig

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
def matmul(a: ow.In = F[M, K], b: ow.In = ow.frozen(F[K, N])):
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


NARROW_CONFIGS = [
    WarpgroupConfig(rows=8, warpgroups=1, panels=1, depth=256, stages=3, split=1, share=1),
    WarpgroupConfig(rows=32, warpgroups=2, panels=1, depth=128, stages=4, split=2, share=2),
    WarpgroupConfig(rows=64, warpgroups=1, panels=2, depth=128, stages=5, split=1, share=4),
    WarpgroupConfig(rows=128, warpgroups=2, panels=1, depth=128, stages=3, split=1, share=2),
]
# Between them: each size of code and of box, along the depth and across it, loads that make no box, and each product.
NARROW_CALLS = {
    "int4": ("linear_int4", {"zeros": "given", "G": 32}),
    "int2": ("linear_int2", {"F": "f16", "zeros": "given", "W_SCALE": "f32"}),
    "int4 in odd groups": ("linear_int4", {"G": 24, "offsets": "given"}),
    "mxfp4": ("linear_mxfp4", {}),
    "fp8 blocks": ("linear_fp8", {"B": 128, "W_SCALE": "f32"}),
    "int8 by int8": ("linear_int8", {"G": 4096, "activations": "int8", "bias": "given"}),
    "fp8 by fp8": ("linear_fp8", {"G": 4096, "activations": "fp8"}),
    "int8 across": ("static_quant_linear", {"x_scale": "given", "Y": "f32"}),
    "int4 across by int8": ("static_quant_linear_int4", {"w_offset": "given"}),
    "fp8 across": ("fp8_linear", {"X8": "e5m2", "W8": "e5m2"}),
    "mxfp4 across": ("mxfp4_weight_linear", {}),
}


def with_last_config(case, config):
    """The choice that gives a case's last kernel a config."""
    stage = program_for(case.op, case.arguments("meta"), TARGETS["sm_90a"]).kernels[-1].number
    return Choice(0, ((stage, config),))
