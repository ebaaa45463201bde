"""RMSNorm with a residual: add x to the residual in place, and return the sum, normalized."""

import opweave as ow

T, N = ow.Size(runtime=True, example=4096), ow.Size(example=4096)
F = ow.DType()


@ow.op
def add_rms_norm(
    x: ow.In = F[T, N], residual: ow.InOut = F[T, N], weight: ow.In = F[N], eps: ow.Float = 1e-6
) -> ow.Out:
    out = ow.empty(F[T, N])
    for t in ow.span(T):
        for n in ow.span(N):
            residual[t, n] += x[t, n]
        scale = ow.rsqrt(ow.sum(residual[t, k] ** 2 for k in ow.span(N)) / N + eps)
        for n in ow.span(N):
            out[t, n] = residual[t, n] * scale * weight[n]
    return out
