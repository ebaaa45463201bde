"""Products whose rows a router sends to experts, as a user would first write them."""

import torch

import opweave as ow
from helpers import integers
from opweave import grid, span
from opweave.analysis.boxes import PANEL
from opweave.codegen.target import TARGETS
from opweave.runtime.op import overriding, program_for
from opweave.schedules.contraction.keyed_block import KeyedConfig

T, L = ow.Size(runtime=True, example=40), ow.Size(runtime=True, example=6)
E, TOP, K, N, P, R = (ow.Size(example=size) for size in (13, 2, 320, 328, 1, 16))
F, Y = ow.DType(), ow.DType()
# Rows of each expert, which between them take every height of a product.
SHARES = (1, 17, 40, 0, 55, 70, 90, 100, 120, 130, 144, 170, 300)


@ow.op
def routed(
    y: ow.InOut = Y[T, TOP, N],
    x: ow.In = F[T, K],
    w: ow.In = F[E, P * N, K],
    bias: ow.In = F[E, P * N],
    ids: ow.In = ow.index(E, none=-1)[T, TOP],
    is_gated: ow.Static = False,
    h: ow.In = ow.optional(F[T, TOP, P, R]),
    b: ow.In = ow.optional(F[L, E, P * N, R]),
    slots: ow.In = ow.optional(ow.index(L, none=-1)[T]),
    ranks: ow.In = ow.optional(ow.extent(R)[L]),
    pool_slots: ow.Int = L,
    pool_rank: ow.Static = R,
):
    def column(part):
        total = ow.sum(x[t, k] * w[e, part * N + n, k] for k in span(K)) + bias[e, part * N + n]
        if h is None:
            return total
        delta = ow.sum(h[t, j, part, r] * b[slots[t], e, part * N + n, r] for r in span(ranks[slots[t]]))
        return total + ow.where(slots[t] >= 0, delta, 0)

    ow.require(1 + is_gated == P)
    for t, j, n in grid(T, TOP, N):
        with ow.when((e := ids[t, j]) >= 0):
            y[t, j, n] = ow.maximum(column(0), 0) * column(1) if is_gated else column(0)


def skewed_ids(device, tokens=None):
    ids = torch.arange(len(SHARES)).repeat_interleave(torch.tensor(SHARES))
    ids = torch.cat([ids, ids.new_full((13,), -1)])
    return ids[torch.randperm(len(ids))].view(-1, 2)[:tokens].to(device)


def routed_inputs(device, *, is_gated=False, rank=0, tokens=None, dtype=torch.bfloat16, depth=320):
    """The last adapter is all NaN, and only the first token has it."""
    ids, experts, parts, columns = skewed_ids(device, tokens), len(SHARES), 1 + is_gated, 328
    shapes = (len(ids), depth), (experts, parts * columns, depth), (experts, parts * columns)
    y = torch.full((*ids.shape, columns), 7, dtype=dtype, device=device)
    given = [y, *(integers(*shape, device=device) for shape in shapes), ids, is_gated]
    if not rank:
        return [*given, None, None, None, None, 0, 0]
    h, b = integers(*ids.shape, parts, rank, device=device), integers(7, experts, parts * columns, rank, device=device)
    slots, ranks = torch.randint(-1, 6, (len(ids),)), torch.tensor([rank, 0, 3, rank, rank - 1, rank // 2, rank])
    b[-1], slots[0] = torch.nan, 6
    for slot, used in enumerate(ranks):
        b[slot, :, :, used:] = torch.nan
    return [*given, h, b, slots.to(device), ranks.to(device), len(b), rank]


def routed_oracle(y, x, w, bias, ids, is_gated, h, b, slots, ranks, *_):
    wanted = y.clone()
    for e in range(len(w)):
        t, j = (ids == e).nonzero(as_tuple=True)
        sums = (x[t].double() @ w[e].double().T + bias[e]).unflatten(1, (1 + is_gated, -1))
        for slot, rank in enumerate([] if h is None else ranks.tolist()):
            own, of_parts = slots[t] == slot, b[slot, e, :, :rank].unflatten(0, (1 + is_gated, -1))
            sums[own] += torch.einsum("tpr,pnr->tpn", h[t[own], j[own], :, :rank].double(), of_parts.double())
        wanted[t, j] = (sums[:, 0].clamp(min=0) * sums[:, 1] if is_gated else sums[:, 0]).to(y.dtype)
    return wanted


def keyed_with(op, given, *configs):
    """Its wide products take these configs, in their order."""
    program = program_for(op, given, TARGETS["sm_90a"])
    kernels = [one for one in program.kernels if one.counted and one.options.problem.columns >= PANEL]
    choice = program.choice
    assert len(kernels) == len(configs)
    for kernel, config in zip(kernels, configs):
        choice = choice.having(kernel.number, config)
    return overriding(choice=choice)


def keyed(rows, warpgroups, panels, depth, stages, split=1, stack=1):
    return KeyedConfig(rows, warpgroups, panels, depth, stages, split, share=1, stack=stack)
