"""One block-scaled FP8 product in several spellings, and its oracle."""

import torch

import opweave as ow
from opweave import In, Static, cdiv, e4m3, f32, grid, span

T, K, N = ow.Size(runtime=True, example=2048), ow.Size(example=4096), ow.Size(example=4096)
G, B = ow.Size(example=128), ow.Size(example=128)
S = ow.DType(f32, ow.bf16)


def spelled(name, total):
    def product(
        x: In = e4m3[T, K], xs: In = S[T, cdiv(K, G)], w: In = e4m3[N, K], ws: In = S[cdiv(N, B), cdiv(K, G)],
        group: Static = G, block: Static = B,
    ):  # fmt: skip
        y = ow.empty(ow.bf16[T, N])
        for t, n in grid(T, N):
            y[t, n] = total(
                lambda k: x[t, k], lambda g: xs[t, g], lambda k: w[n, k], lambda g: ws[n // block, g], group
            )
        return y

    product.__name__ = name
    return ow.op(product)


def in_two_sums(x, xs, w, ws, group):
    ow.require(K % group == 0)
    return ow.sum(
        xs(g) * ws(g) * ow.sum(x(g * group + k) * w(g * group + k) for k in span(group)) for g in span(K // group)
    )


def in_one_sum(x, xs, w, ws, group):
    return ow.sum(x(k) * w(k) * ws(k // group) * xs(k // group) for k in span(K))


def dequantized(x, xs, w, ws, group):
    return ow.sum(ow.cast(ow.bf16, x(k) * xs(k // group)) * ow.cast(ow.bf16, w(k) * ws(k // group)) for k in span(K))


SPELLINGS = nested, flat, rounded = [spelled(one.__name__, one) for one in (in_two_sums, in_one_sum, dequantized)]


def inputs(device, rows, depth, columns, group=128, block=128, dtype=torch.float32):
    """Small integers and powers of two, so that every sum is exact."""
    x, w = (torch.randint(-2, 3, (count, depth), device=device).to(torch.float8_e4m3fn) for count in (rows, columns))
    counts = rows, -(-columns // block)
    xs, ws = ((2.0 ** torch.randint(-2, 2, (count, -(-depth // group)), device=device)).to(dtype) for count in counts)
    return x, xs, w, ws, group, block


def oracle(x, xs, w, ws, group, block):
    left = x.double() * xs.double().repeat_interleave(group, 1)[:, : x.shape[1]]
    right = w.double() * ws.double().repeat_interleave(block, 0).repeat_interleave(group, 1)[: len(w), : w.shape[1]]
    return (left @ right.T).bfloat16()


@ow.op
def weights_only(
    x: In = ow.bf16[T, K], w: In = e4m3[N, K], ws: In = S[cdiv(N, B), cdiv(K, G)], group: Static = G, block: Static = B
):
    y = ow.empty(ow.bf16[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.sum(x[t, k] * ow.cast(ow.bf16, w[n, k] * ws[n // block, k // group]) for k in span(K))
    return y
