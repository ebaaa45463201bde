"""Specs with their maths in torch, whose autograd in float64 is the oracle for derived gradients."""

import torch

import opweave as ow
from opweave import In, InOut, grid, span
from opweave.testing import Case

T, B = ow.Size(runtime=True, example=7), ow.Size(runtime=True, example=3)
N, K, G, Q = ow.Size(example=20), ow.Size(example=24), ow.Size(example=2), ow.Size(example=3)
F, functional = ow.DType(), torch.nn.functional
IN_TORCH = {}


def leaves(device, *shapes):
    return [(torch.randn(shape, device=device) / 3).requires_grad_() for shape in shapes]


def drawn(op, device, dtype=torch.float32, **sizes):
    given = Case(op, F="f32", **sizes).arguments("cpu")
    floats = ((torch.randn(one.shape) / 2).to(dtype) if one.is_floating_point() else one for one in given)
    return [one.to(device).requires_grad_(one.is_floating_point()) for one in floats]


def assert_same_gradients(ours, theirs, given, most_error=2e-5):
    exact = [one.detach().cpu().double().requires_grad_() if one.requires_grad else one.cpu() for one in given]
    exact = [one.double() if one.is_floating_point() else one for one in exact]
    results = [one if isinstance(one, tuple) else (one,) for one in (ours(*given), theirs(*exact))]
    upstream = [torch.randn_like(one) for one in results[0]]
    got = torch.autograd.grad(results[0], [one for one in given if one.requires_grad], upstream)
    wanted = [one for one in exact if one.requires_grad]
    expected = torch.autograd.grad(results[1], wanted, [one.cpu().double() for one in upstream])
    for one, other in zip(got, expected, strict=True):
        assert one.shape == other.shape and (one.cpu() - other).norm() <= most_error * other.norm()


def also(in_torch):
    def declare(function):
        IN_TORCH[op := ow.op(function)] = in_torch
        return op

    return declare


def mixed(m, x, y, power):
    """Every function of one value, in the module m."""
    inside = m.log(y * y + 1) + m.log2(y * y + 2) + m.log1p(x * x) + m.sqrt(x * x + 1) + m.rsqrt(y * y + 3)
    waves = m.sin(x) * m.cos(y) + m.tanh(x - y) + m.erf(x) + m.exp2(y) + m.expm1(-x) + m.exp(x / (abs(y) + 1))
    return inside * waves + m.maximum(x, y) * m.minimum(x, -y) + m.sigmoid(x) * m.floor(y) + power


@also(lambda x, y: mixed(torch, x, y, (x * x + 1) ** y))
def elementwise(x: In = F[T, N], y: In = F[N]):
    out = ow.empty(F[T, N])
    for t, n in grid(T, N):
        out[t, n] = mixed(ow, x[t, n], y[n], (x[t, n] ** 2 + 1) ** y[n])
    return out


@also(lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias))
def layer_norm(x: In = F[T, N], gain: In = F[N], bias: In = F[N]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        mean = ow.sum(x[t, k] for k in span(N)) / N
        variance = ow.sum((x[t, k] - mean) ** 2 for k in span(N)) / N
        y[t, n] = (x[t, n] - mean) * ow.rsqrt(variance + 1e-5) * gain[n] + bias[n]
    return y


@also(lambda x, w: functional.silu((x @ w.T).chunk(2, 1)[0]) * (x @ w.T).chunk(2, 1)[1])
def swiglu(x: In = F[T, K], gate_up: In = F[2 * N, K]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        gate, up = (ow.sum(x[t, k] * gate_up[row, k] for k in span(K)) for row in (n, N + n))
        y[t, n] = gate * ow.sigmoid(gate) * up
    return y


@also(lambda logits, label: functional.cross_entropy(logits, label.long(), reduction="none"))
def cross_entropy(logits: In = F[T, N], label: In = ow.index(N, none=-100)[T]):
    loss = ow.empty(F[T])
    for t in span(T):
        loss[t] = ow.where(label[t] < 0, 0, ow.logsumexp(logits[t, n] for n in span(N)) - logits[t, label[t]])
    return loss


@also(lambda x: (x.softmax(1), x.amin(1) * x.amax(1)))
def spelled_softmax(x: In = F[T, N]):
    y, ends = ow.empty(F[T, N]), ow.empty(F[T])
    for t in span(T):
        top = ow.amax(x[t, n] for n in span(N))
        ends[t] = top * ow.amin(x[t, n] for n in span(N))
        for n in span(N):
            y[t, n] = ow.exp(x[t, n] - top) / ow.sum(ow.exp(x[t, k] - top) for k in span(N))
    return y, ends


def _attention(q, k, v, sink):
    k, v = (one.repeat_interleave(len(q) // len(k), 0) for one in (k, v))
    scores = (q @ k.mT / 4).masked_fill(torch.ones(q.shape[1], q.shape[1]).triu(1).bool(), -torch.inf)
    return torch.cat([scores, sink[:, None, None].expand(-1, q.shape[1], 1)], 2).softmax(2)[..., :-1] @ v


@also(_attention)
def attention(q: In = F[G * Q, T, K], k: In = F[G, T, K], v: In = F[G, T, N], sink: In = F[G * Q]):
    y = ow.empty(F[G * Q, T, N])
    for h, t, n in grid(G * Q, T, N):
        weights = ow.softmax(lambda j: ow.sum(q[h, t, i] * k[h // Q, j, i] for i in span(K)) / 4, t + 1, sink=sink[h])
        y[h, t, n] = ow.sum(ow.cast(F, p) * v[h // Q, j, n] for j, p in weights)
    return y


def _routed(x, router, w):
    best, experts = (x @ router.T).topk(2)
    return (torch.einsum("tk,tjnk->tjn", x, w[experts]).tanh() * best.softmax(1)[..., None]).sum(1)


@also(_routed)
def routed(x: In = F[T, K], router: In = F[5, K], w: In = F[5, N, K]):
    logits, experts, y = ow.temp(ow.f32[T, 5]), ow.temp(ow.index(5)[T, 2]), ow.zeros(F[T, N])
    for t, e in grid(T, 5):
        logits[t, e] = ow.sum(x[t, k] * router[e, k] for k in span(K))
    for t in span(T):
        for j, e in ow.top_k(lambda e: logits[t, e], 5, 2):
            experts[t, j] = e
    for t, n in grid(T, N):
        for j, share in ow.softmax(lambda j: logits[t, experts[t, j]], 2):
            y[t, n] += share * ow.tanh(ow.sum(x[t, k] * w[experts[t, j], n, k] for k in span(K)))
    return y


def _segment_means(x, gain, starts):
    return torch.stack([(x[a:b] * own).sum(0) / max(b - a, 1) for a, b, own in zip(starts, starts[1:], gain)])


@also(_segment_means)
def segment_means(x: In = F[T, N], gain: In = F[B, N], starts: In = ow.offsets(T)[B + 1]):
    y = ow.zeros(F[B, N])
    for b, t in ow.ragged(starts):
        for n in span(N):
            y[b, n] += x[t, n] * gain[b, n] / (starts[b + 1] - starts[b])
    return y


@also(lambda x, taps: functional.conv1d(x.T, taps[:, None], padding=3, groups=len(taps)).T[: len(x)])
def convolution(x: In = F[T, N], taps: In = F[N, 4]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.sum(ow.where(t + i >= 3, x[t + i - 3, n], 0) * taps[n, i] for i in span(4))
    return y


def _overwritten(x):
    h = (x * x).sin() * x
    return torch.cat([h[:, :1], x[:, 1:2] * 3, h[:, 2:]], 1).flip(1).exp() * x[:, ::2].sum(1, keepdim=True)


@also(_overwritten)
def overwritten(x: In = F[T, N]):
    h, y = ow.temp(ow.f32[T, N]), ow.empty(F[T, N])
    for t, n in grid(T, N):
        h[t, n] = x[t, n] * x[t, n]
    for t, n in grid(T, N):
        h[t, n] = ow.sin(h[t, n]) * x[t, n]
    for t in span(T):
        h[t, 1] = x[t, 1] * 3
    for t, n in grid(T, N):
        y[t, n] = ow.exp(h[t, N - 1 - n]) * ow.sum(x[t, k] for k in span(0, N, 2))
    return y


def adapted_in_torch(y, x, a, b, slot):
    return y + torch.einsum("tk,trk,tnr->tn", x, a[slot], b[slot]) * (slot >= 0)[:, None]


@ow.op
def adapted(
    y: InOut = F[T, N], x: In = F[T, K], a: In = F[B, Q, K], b: In = F[B, N, Q], slot: In = ow.index(B, none=-1)[T]
):
    h = ow.temp(F[T, Q])
    for t in span(T):
        with ow.when(slot[t] >= 0):
            for r in span(Q):
                h[t, r] = ow.sum(x[t, k] * a[slot[t], r, k] for k in span(K))
            for n in span(N):
                y[t, n] += ow.sum(h[t, r] * b[slot[t], n, r] for r in span(Q))


@ow.op
def scaled_in_place(y: InOut = F[T, K], x: In = F[T, K]):
    norms = ow.empty(F[T])
    for t, k in grid(T, K):
        y[t, k] = ow.sin(y[t, k]) * x[t, k]
    for t in span(T):
        norms[t] = ow.sum(y[t, k] * y[t, k] for k in span(K))
    return norms


@also(lambda x, w: functional.silu(sum(functional.pad(x, (0, 0, j, 0))[: len(x)] * w[:, j] for j in range(3))))
def causal_convolution(x: In = F[T, N], w: In = F[N, 3]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        z = ow.sum(ow.where(t >= j, x[t - j, n] * w[n, j], 0) for j in span(3))
        y[t, n] = z * ow.sigmoid(z)
    return y
