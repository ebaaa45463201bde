"""Layers around a matrix product. Each is written as its maths reads: no axis is flattened, and no result is stored."""

import opweave as ow
from opweave import In, Out, Value, grid, span

T, B, S = (ow.Size(runtime=True, example=count) for count in (4096, 2, 2048))
K, N, WORDS = (ow.Size(example=count) for count in (4096, 14336, 128256))
HEIGHT, WIDTH, CHANNELS, FILTERS = (ow.Size(example=count) for count in (56, 56, 128, 128))
F, GROUP = ow.DType(), 128


@ow.op
def linear(x: In = F[B, S, K], weight: In = F[N, K]) -> Out:
    """Sequences and tokens become the rows of one product."""
    y = ow.empty(F[B, S, N])
    for b, s, n in grid(B, S, N):
        y[b, s, n] = ow.sum(x[b, s, k] * weight[n, k] for k in span(K))
    return y


@ow.op
def swiglu(x: In = F[T, K], gate_up: In = F[2 * N, K]) -> Out:
    """Python's loops and helpers run while the spec is traced."""
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        gate, up = (ow.sum(x[t, k] * gate_up[row, k] for k in span(K)) for row in (n, N + n))
        y[t, n] = gate * ow.sigmoid(gate) * up
    return y


@ow.op
def int4_geglu(
    x: In = F[T, K], codes: In = ow.packed(ow.u4[2 * N, K], axis=1), scales: In = F[2 * N, K // GROUP]
) -> Out:
    """A quantized weight is an expression. The cast lets it reach the tensor cores."""

    def weight(row: Value, k: Value) -> Value:
        return ow.cast(F, (codes[row, k] - 8) * scales[row, k // GROUP])

    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        gate, up = (ow.sum(x[t, k] * weight(row, k) for k in span(K)) for row in (n, N + n))
        y[t, n] = gate * (1 + ow.erf(gate / 2**0.5)) / 2 * up
    return y


@ow.op
def head_loss(x: In = F[T, K], head: In = F[WORDS, K], label: In = ow.index(WORDS)[T]) -> Out:
    """A linear layer and its cross-entropy."""

    def logit(t: Value, word: Value) -> Value:
        return ow.sum(x[t, k] * head[word, k] for k in span(K))

    loss = ow.empty(ow.f32[T])
    for t in span(T):
        top = ow.amax(logit(t, word) for word in span(WORDS))
        total = ow.sum(ow.exp(logit(t, word) - top) for word in span(WORDS))
        loss[t] = ow.log(total) + top - logit(t, label[t])
    return loss


@ow.op
def conv2d(image: In = F[B, HEIGHT, WIDTH, CHANNELS], taps: In = F[FILTERS, 3, 3, CHANNELS]) -> Out:
    """`where` pads: the load on its other side does not happen."""

    def pixel(b: Value, row: Value, column: Value, c: Value) -> Value:
        is_inside = (row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH)
        return ow.where(is_inside, image[b, row, column, c], 0)

    y = ow.empty(F[B, HEIGHT, WIDTH, FILTERS])
    for b, i, j, f in grid(B, HEIGHT, WIDTH, FILTERS):
        window = grid(3, 3, CHANNELS)
        y[b, i, j, f] = ow.sum(pixel(b, i + u - 1, j + v - 1, c) * taps[f, u, v, c] for u, v, c in window)
    return y
