"""A mixture-of-experts projection: each token goes through its own expert's matrix, then a GELU."""

import opweave as ow

T = ow.Size(runtime=True, example=1024)
E, K, N = ow.Size(example=8), ow.Size(example=256), ow.Size(example=256)
F = ow.DType()


@ow.op
def moe_gelu(x: ow.In = F[T, K], w: ow.In = F[E, N, K], expert: ow.In = ow.index(E)[T]) -> ow.Out:
    out = ow.empty(F[T, N])
    for t, n in ow.grid(T, N):
        z = ow.sum(x[t, k] * w[expert[t], n, k] for k in ow.span(K))
        out[t, n] = 0.5 * z * (1 + ow.erf(z * 0.5**0.5))
    return out
