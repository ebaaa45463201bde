"""Specs with ordered loops, and what torch or plain Python makes of each."""

import torch

import opweave as ow
from opweave import In, InOut, f32, grid, span, steps

T, S = ow.Size(runtime=True, example=3), ow.Size(runtime=True, example=70)
D, N, F = ow.Size(example=5), ow.Size(example=16), ow.DType()


@ow.op
def linear(a: In = f32[T, S], x: In = f32[T, S]):
    y, h = ow.empty(f32[T, S]), ow.zeros(f32[T])
    for t in span(T):
        for s in steps(S):
            h[t] = a[t, s] * h[t] + x[t, s]
            y[t, s] = h[t]
    return y


def linear_in_python(a, x):
    rows = []
    for factors, terms in zip(a.tolist(), x.tolist()):
        h = 0.0
        rows.append([h := factor * h + term for factor, term in zip(factors, terms)])
    return torch.tensor(rows, dtype=torch.float64).view(a.shape)


@ow.op
def first_apart(x: In = F[T, S]):
    y = ow.empty(F[T, S])
    for t in span(T):
        with ow.when(S > 0):
            y[t, 0] = x[t, 0]
        for s in steps(1, S):
            y[t, s] = y[t, s - 1] + x[t, s]
    return y


@ow.op
def two_branches(x: In = F[T, S]):
    y = ow.empty(F[T, S])
    for t in span(T):
        for s in steps(S):
            with ow.when(s == 0):
                y[t, s] = x[t, s]
            with ow.when(s > 0):
                y[t, s] = y[t, s - 1] + x[t, s]
    return y


@ow.op
def steps_outside(x: In = F[T, S]):
    y, total = ow.empty(F[T, S]), ow.zeros(f32[T])
    for s in steps(S):
        for t in span(T):
            total[t] += x[t, s]
        for t in span(T):
            y[t, s] = total[t]
    return y


@ow.op
def in_place(x: InOut = F[T, S]):
    for t in span(T):
        for s in steps(1, S):
            x[t, s] += x[t, s - 1]


CUMSUMS = first_apart, two_branches, steps_outside, in_place


@ow.op
def exclusive(x: In = ow.i32[S]):
    starts, total = ow.empty(ow.i32[S]), ow.zeros(ow.i32[1])
    for s in steps(S):
        before = total[0]
        total[0] = before + x[s]
        starts[s] = before
    return starts, total


@ow.op
def running_maximum(x: In = F[S, D]):
    y = ow.empty(F[S, D])
    for s in steps(S):
        for d in span(D):
            y[s, d] = ow.where(s == 0, x[s, d], ow.maximum(y[s - 1, d], x[s, d]))
    return y


@ow.op
def returns(reward: In = f32[T, S], done: In = ow.boolean[T, S]):
    """Discounted, from the last step backwards."""
    y, later = ow.empty(f32[T, S]), ow.zeros(f32[T])
    for t in span(T):
        for s in steps(S - 1, -1, -1):
            later[t] = ow.where(done[t, s], reward[t, s], reward[t, s] + 0.9 * later[t])
            y[t, s] = later[t]
    return y


def returns_in_torch(reward, done):
    return linear_in_python(0.9 * (~done).double().flip(1), reward.flip(1)).flip(1)


@ow.op
def every_state(a: In = f32[D, N], x: In = F[S, D], c: In = F[S, N]):
    """It writes a temp with the states of all steps, and reads only the last two."""
    y, h = ow.empty(f32[S, D]), ow.temp(f32[S, D, N])
    for s in steps(S):
        for d, n in grid(D, N):
            h[s, d, n] = ow.sigmoid(a[d, n]) * ow.where(s > 0, h[s - 1, d, n], 0) + x[s, d]
        for d in span(D):
            y[s, d] = ow.sum(h[s, d, n] * c[s, n] for n in span(N))
    return y


def every_state_in_torch(a, x, c):
    h, rows = torch.zeros_like(a), []
    for own, weights in zip(x, c):
        rows.append((h := a.sigmoid() * h + own[:, None]) @ weights)
    return torch.stack(rows)


@ow.op
def elman(x: In = F[T, S, N], into: In = F[N, N], back: In = F[N, N]):
    """Each element of a step needs all of the step before."""
    y, h, new = ow.empty(f32[T, S, N]), ow.zeros(f32[T, N]), ow.temp(f32[T, N])
    for t in span(T):
        for s in steps(S):
            for n in span(N):
                driven = ow.sum(x[t, s, k] * into[n, k] for k in span(N))
                new[t, n] = ow.tanh((driven + ow.sum(h[t, k] * back[n, k] for k in span(N))) / N)
            for n in span(N):
                h[t, n] = y[t, s, n] = new[t, n]
    return y


def elman_in_torch(x, into, back):
    h = torch.zeros_like(x[:, 0])
    return torch.stack([h := ((own @ into.T + h @ back.T) / len(back)).tanh() for own in x.unbind(1)], 1)


@ow.op
def compacted(x: In = f32[T, S]):
    """The state chooses where a step stores."""
    y, count = ow.zeros(f32[T, S]), ow.zeros(ow.i32[T])
    for t in span(T):
        for s in steps(S):
            with ow.when(x[t, s] > 0):
                y[t, count[t]] = x[t, s]
                count[t] += 1
    return y


def compacted_in_torch(x):
    return x.clamp(min=0).gather(1, (x <= 0).int().sort(stable=True).indices)


@ow.op
def edit_distance(a: In = ow.i32[T, D], b: In = ow.i32[T, N]):
    table, distance = ow.temp(ow.i32[T, D + 1, N + 1]), ow.empty(ow.i32[T])
    for t in span(T):
        for i in steps(D + 1):
            for j in steps(N + 1):
                inside = (i > 0) & (j > 0)
                replaced = table[t, i - 1, j - 1] + (a[t, i - 1] != b[t, j - 1])
                table[t, i, j] = ow.where(
                    inside, ow.minimum(replaced, ow.minimum(table[t, i - 1, j], table[t, i, j - 1]) + 1), i + j
                )
        distance[t] = table[t, D, N]
    return distance


@ow.op
def pooled(
    x: In = F[S, D],
    starts: In = ow.offsets(S)[T + 1],
    slot: In = ow.index(N, none=-1, unique=True)[T],
    pool: InOut = f32[N, D],
):
    """Sequences end to end, each with its state in a pool."""
    y = ow.zeros(f32[S, D])
    for t, d in grid(T, D):
        with ow.when(slot[t] >= 0):
            for s in steps(starts[t], starts[t + 1]):
                pool[slot[t], d] = pool[slot[t], d] / 2 + x[s, d]
                y[s, d] = pool[slot[t], d]
    return y


@ow.op
def in_chunks(x: In = F[T, S]):
    """Each 16 start again."""
    y = ow.empty(F[T, S])
    for t, chunk in grid(T, ow.cdiv(S, 16)):
        for i in steps(16):
            with ow.when((s := 16 * chunk + i) < S):
                y[t, s] = x[t, s] + ow.where(i > 0, y[t, s - 1], 0)
    return y


@ow.op
def distribution(x: In = F[T, S]):
    y = ow.empty(f32[T, S])
    for t in span(T):
        total = ow.logsumexp(x[t, s] for s in span(S))
        for s in steps(S):
            y[t, s] = ow.where(s > 0, y[t, s - 1], 0) + ow.exp(x[t, s] - total)
    return y


IN_TORCH = {
    **dict.fromkeys(CUMSUMS, lambda x: x.cumsum(1)),
    exclusive: lambda x: x.cumsum(0) - x,
    running_maximum: lambda x: x.cummax(0).values,
    returns: returns_in_torch,
    every_state: every_state_in_torch,
    elman: elman_in_torch,
    compacted: compacted_in_torch,
    in_chunks: lambda x: torch.cat([chunk.cumsum(1) for chunk in x.split(16, 1)], 1),
    distribution: lambda x: x.softmax(1).cumsum(1),
}
