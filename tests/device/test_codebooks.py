"""Tables that packed codes index. A warp holds one that its threads share, and loads from any other."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact, integers
from opweave.codegen.target import TARGETS
from opweave.runtime.op import program_for
from quantized import packed

T = ow.Size(runtime=True)
E, N, K = ow.Size(), ow.Size(), ow.Size()
EXPERTS, COLUMNS, DEPTH = 3, 128, 512


@ow.op
def signed(x: ow.In = ow.bf16[T, K], q: ow.In = ow.packed(ow.i4[N, K], axis=1), table: ow.In = ow.bf16[16]):
    y = ow.empty(ow.f32[T, N])
    for t, n in ow.grid(T, N):
        y[t, n] = ow.sum(x[t, k] * table[q[n, k] + 8] for k in ow.span(K))
    return y


@ow.op
def two_bits(x: ow.In = ow.bf16[T, K], q: ow.In = ow.packed(ow.u2[N, K], axis=1), table: ow.In = ow.f32[4]):
    y = ow.empty(ow.f32[T, N])
    for t, n in ow.grid(T, N):
        y[t, n] = ow.sum(x[t, k] * ow.cast(ow.bf16, table[q[n, k]]) for k in ow.span(K))
    return y


@ow.op
def by_column(x: ow.In = ow.bf16[T, K], q: ow.In = ow.packed(ow.u4[N, K], axis=1), table: ow.In = ow.bf16[N, 16]):
    y = ow.empty(ow.f32[T, N])
    for t, n in ow.grid(T, N):
        y[t, n] = ow.sum(x[t, k] * table[n, q[n, k]] for k in ow.span(K))
    return y


@ow.op
def by_expert(
    x: ow.In = ow.bf16[T, K],
    q: ow.In = ow.packed(ow.u4[E, N, K], axis=2),
    table: ow.In = ow.bf16[E, 16],
    expert: ow.In = ow.index(E)[T],
):
    y = ow.empty(ow.f32[T, N])
    for t, n in ow.grid(T, N):
        y[t, n] = ow.sum(x[t, k] * table[expert[t], q[expert[t], n, k]] for k in ow.span(K))
    return y


OPS = {op.__name__: op for op in (signed, two_bits, by_column, by_expert)}


def drawn(op, tokens, device):
    """The arguments, and the result by indexing in torch."""
    bits, tables = 2 if op is two_bits else 4, {by_column: (COLUMNS,), by_expert: (EXPERTS,)}.get(op, ())
    codes = torch.randint(2**bits, (EXPERTS,) * (op is by_expert) + (COLUMNS, DEPTH))
    table = torch.rand(*tables, 2**bits).argsort().float() - 5
    x, expert = integers(tokens, DEPTH).float(), torch.randint(EXPERTS, (tokens,))
    places = codes ^ 8 if op is signed else codes  # in two's complement, that adds 8
    dense = table.gather(-1, places.reshape(*tables, -1)).view(codes.shape)
    expected = torch.einsum("tk,tnk->tn", x, dense[expert]) if op is by_expert else x @ dense.T
    words = packed(codes, bits, codes.dim() - 1, range(8 // bits), torch.uint8)
    arguments = [x.bfloat16(), words, table if op is two_bits else table.bfloat16(), *[expert] * (op is by_expert)]
    return [part.to(device) for part in arguments], expected


@pytest.mark.parametrize("name", OPS)
def test_a_few_rows(gpu_form, name):
    arguments, expected = drawn(OPS[name], 5, gpu_form)
    assert_exact(OPS[name](*arguments), expected)


@pytest.mark.parametrize("tokens", [40, 700])
@pytest.mark.parametrize("name", OPS)
def test_many_rows(cuda, name, tokens):
    arguments, expected = drawn(OPS[name], tokens, cuda)
    assert_exact(OPS[name](*arguments), expected)


@pytest.mark.parametrize("tokens", [5, 700])
@pytest.mark.parametrize("name", OPS)
def test_only_a_table_that_a_warp_shares_is_shuffled(name, tokens):
    arguments, _ = drawn(OPS[name], tokens, "meta")
    source = program_for(OPS[name], arguments, TARGETS["sm_90a"]).source()
    assert ("looked_up(" in source) == (name != "by_column")
