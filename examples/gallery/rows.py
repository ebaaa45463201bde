"""Kernels that take statistics of rows and columns. Memory bounds them all."""

import opweave as ow
from opweave import In, Out, grid, span

T, N = ow.Size(runtime=True, example=8192), ow.Size(example=4096)
F, GROUP, LARGEST_FP8 = ow.DType(), 128, 448


def inverse_rms(x: In, t: ow.Value) -> ow.Value:
    return ow.rsqrt(ow.sum(x[t, n] ** 2 for n in span(N)) / N + 1e-6)


@ow.op
def softmax(x: In = F[T, N]) -> Out:
    y = ow.empty(F[T, N])
    for t in span(T):
        for n, share in ow.softmax(lambda at: x[t, at], N):
            y[t, n] = share
    return y


@ow.op
def layer_norm(x: In = F[T, N], gain: In = F[N], bias: In = F[N]) -> Out:
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        mean = ow.sum(x[t, k] for k in span(N)) / N
        variance = ow.sum((x[t, k] - mean) ** 2 for k in span(N)) / N
        y[t, n] = (x[t, n] - mean) * ow.rsqrt(variance + 1e-5) * gain[n] + bias[n]
    return y


@ow.op
def rms_to_fp8(x: In = F[T, N], gain: In = F[N]) -> tuple[Out, Out]:
    """A store rounds to its tensor's dtype."""
    codes, scales = ow.empty(ow.e4m3[T, N]), ow.empty(ow.f32[T])
    for t in span(T):
        factor = inverse_rms(x, t)
        scales[t] = scale = ow.amax(abs(x[t, n] * factor * gain[n]) for n in span(N)) / LARGEST_FP8
        for n in span(N):
            codes[t, n] = x[t, n] * factor * gain[n] / scale
    return codes, scales


@ow.op
def rms_to_fp8_groups(x: In = F[T, N], gain: In = F[N]) -> tuple[Out, Out]:
    ow.require(N % GROUP == 0)
    codes, scales = ow.empty(ow.e4m3[T, N]), ow.empty(ow.f32[T, N // GROUP])
    for t, g in grid(T, N // GROUP):
        factor, first = inverse_rms(x, t), g * GROUP
        most = ow.amax(abs(x[t, n] * factor * gain[n]) for n in span(first, first + GROUP))
        scales[t, g] = scale = most / LARGEST_FP8
        for n in span(first, first + GROUP):
            codes[t, n] = x[t, n] * factor * gain[n] / scale
    return codes, scales


@ow.op
def cross_entropy(logits: In = F[T, N], label: In = ow.i64[T]) -> Out:
    """A negative label is ignored, as torch's -100 is."""
    loss = ow.empty(ow.f32[T])
    for t in span(T):
        top = ow.amax(logits[t, n] for n in span(N))
        total = ow.sum(ow.exp(logits[t, n] - top) for n in span(N))
        loss[t] = ow.where(label[t] < 0, 0, ow.log(total) + top - logits[t, label[t]])
    return loss


@ow.op
def column_sums(x: In = F[T, N]) -> Out:
    """`+=` adds up the iterations that meet at one element."""
    sums = ow.zeros(ow.f32[N])
    for t, n in grid(T, N):
        sums[n] += x[t, n]
    return sums


@ow.op
def rms_backward(dy: In = F[T, N], x: In = F[T, N], gain: In = F[N]) -> tuple[Out, Out]:
    dx, dgain = ow.empty(F[T, N]), ow.zeros(ow.f32[N])
    for t in span(T):
        factor = inverse_rms(x, t)
        along_x = ow.sum(dy[t, n] * gain[n] * x[t, n] for n in span(N)) * factor**2 / N
        for n in span(N):
            dx[t, n] = (dy[t, n] * gain[n] - along_x * x[t, n]) * factor
            dgain[n] += dy[t, n] * x[t, n] * factor
    return dx, dgain
