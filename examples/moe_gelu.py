"""A mixture-of-experts projection: each token goes through its own expert's matrix, then a GELU."""

import opweave as ow

T, E, K, N = ow.Size(runtime=True), ow.Size(), ow.Size(), ow.Size()
F = ow.DType()


@ow.op
def moe_gelu(x: ow.In = F[T, K], w: ow.In = F[E, N, K], expert: ow.In = ow.index(E)[T]) -> ow.Out:
    out = ow.empty(F[T, N])
    for t, n in ow.grid(T, N):
        z = ow.sum(x[t, k] * w[expert[t], n, k] for k in ow.span(K))
        out[t, n] = 0.5 * z * (1 + ow.erf(z * 0.5**0.5))
    return out
