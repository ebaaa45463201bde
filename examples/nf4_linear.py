"""A 4-bit format of your own: NF4 as bitsandbytes stores it, without its second quantization of the scales."""

from collections.abc import Callable

import opweave as ow

T, K, N = ow.Size(runtime=True, example=16), ow.Size(example=4096), ow.Size(example=4096)
F = ow.DType()
GROUP = 64


@ow.view(F[N, K])
def nf4(
    codes: ow.In = ow.packed(ow.u4[N, K], axis=1, order=(1, 0)),  # even k in a byte's high half
    absmax: ow.In = ow.f32[N, ow.cdiv(K, GROUP)],
    quant_map: ow.In = ow.f32[16],
) -> Callable[[ow.Value, ow.Value], ow.Value]:
    return lambda n, k: quant_map[codes[n, k]] * absmax[n, k // GROUP]


@ow.op
def linear(x: ow.In = F[T, K], weight: ow.In = F[N, K]) -> ow.Out:
    """x W^T."""
    y = ow.empty(F[T, N])
    for t, n in ow.grid(T, N):
        y[t, n] = ow.sum(x[t, k] * weight[n, k] for k in ow.span(K))
    return y


nf4_linear = linear.with_views("nf4_linear", weight=nf4)  # nf4_linear(x, codes, absmax, quant_map)
