"""However a layer is spelled it gets the kernels of the plain spelling, and a plan that stays slow says so."""

import json
import re
import warnings
from math import prod

import pytest
import torch

import fused
import opweave as ow
import rows
import spellings
from helpers import ROOT
from opweave.codegen.target import TARGETS
from opweave.ir.fingerprint import fingerprint
from opweave.ir.nodes import evaluate
from opweave.ops.built_in import BUILT_IN
from opweave.planner.slowness import slowness_of
from opweave.runtime import table_format
from opweave.runtime.binding import bind
from opweave.runtime.op import program_for
from opweave.testing import Case
from spellings import D, F, K, N, T

H100 = TARGETS["sm_90a"]


def planned(op, **settings):
    return program_for(op, Case(op, **settings).arguments("meta"), H100)


def slowness(op, **settings):
    sizes = bind(op._spec, Case(op, **settings).arguments("meta")).sizes
    return "\n".join(map(str, slowness_of(planned(op, **settings), sizes)))


def by_name(op):
    return op.__name__


@pytest.mark.parametrize("tokens", [8, 64, 2048])
def test_axes_that_are_not_flattened_change_nothing(tokens):
    (plain,) = planned(spellings.linear, T=tokens).kernels
    others = [planned(spellings.on_sequences, B=batch, S=tokens // batch) for batch in (1, 4, tokens)]
    for program in [*others, planned(spellings.into_heads, T=tokens), planned(spellings.from_heads, T=tokens)]:
        assert [(one.config, one.microseconds) for one in program.kernels] == [(plain.config, plain.microseconds)]


def test_each_sequences_last_token_is_one_product():
    x, w = torch.empty(64, 100, 4096, device="meta").bfloat16(), torch.empty(4096, 4096, device="meta").bfloat16()
    (kernel,) = program_for(spellings.on_sequences, (x[:, -1:], w), H100).kernels
    assert kernel.config == planned(spellings.linear, T=64).kernels[0].config


@pytest.mark.parametrize(
    ("op", "products"),
    [(spellings.with_activation, 1), (spellings.scaled_by_its_row, 1), (spellings.best_logit, 1)],
)
def test_each_product_runs_once_and_at_full_speed(op, products):
    plain = planned(spellings.linear).microseconds
    kernels = [kernel for kernel in planned(op).kernels if kernel.schedule != "loops"]
    assert [kernel.config.FORM for kernel in kernels] == ["tiled_warpgroups"] * products
    assert all(kernel.microseconds < 1.25 * plain for kernel in kernels)


@pytest.mark.parametrize(
    "op",
    [
        *spellings.IN_TORCH,
        spellings.append,
        spellings.moving_average,
        *rows.IN_TORCH,
        *fused.IN_TORCH,
        *BUILT_IN.values(),
    ],
    ids=by_name,
)
def test_no_plan_is_slow(op):
    assert slowness(op) == ""


@pytest.mark.parametrize("op", [fused.mixture, fused.keyed_sequences], ids=by_name)
def test_a_routed_product_stores_whole_rows_from_warpgroups(op):
    (product,) = (kernel for kernel in planned(op).kernels if kernel.counted)
    assert product.config.FORM == "keyed_warpgroups"
    assert not any("strided" in line for line in product.details)


@ow.op
def not_rounded(x: ow.In = F[T, K], gain: ow.In = F[K], w: ow.In = F[N, K]):
    y = ow.empty(F[T, N])
    for t, n in ow.grid(T, N):
        y[t, n] = ow.sum(x[t, k] * gain[k] * w[n, k] for k in ow.span(K))
    return y


@ow.op
def weights_not_rounded(q: ow.In = F[T, D], keys: ow.In = F[8 * N, D], count: ow.Int = N):
    y = ow.empty(F[T, D])
    for t, d in ow.grid(T, D):
        weights = ow.softmax(lambda j: ow.sum(q[t, k] * keys[j, k] for k in ow.span(D)), 8 * N)
        y[t, d] = ow.sum(p * keys[j, d] for j, p in weights)
    return y


@ow.op
def untyped_experts(x: ow.In = F[T, K], w: ow.In = F[8 * N, K], ids: ow.In = ow.i64[T]):
    y = ow.empty(F[T, N])
    for t, n in ow.grid(T, N):
        y[t, n] = ow.sum(x[t, k] * w[ids[t] * N + n, k] for k in ow.span(K))
    return y


@ow.op
def histogram(at: ow.In = ow.index(N)[T], counts: ow.InOut = ow.i8[N]):
    for t in ow.span(T):
        counts[at[t]] += 1


@ow.op
def in_place(x: ow.In = F[T, K], at: ow.In = ow.i64[T, K], y: ow.InOut = F[T, K]):
    for t, k in ow.grid(T, K):
        y[t, k] = ow.amax(x[at[t, j], j] for j in ow.span(K)) + ow.amax(x[at[j, k], k] for j in ow.span(T))


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (not_rounded, r"since x\[t, k\] \* gain\[k\] needs more than 16 bits. Round that with cast"),
        (weights_not_rounded, "since the weight of each key needs more than 16 bits"),
        (untyped_experts, r"mixes ids with another loop; give it the type index\(...\)"),
        (histogram, "the iterations of t may meet at one element"),
        (in_place, r"is worked out again for each t. Store it in a temp\(\)"),
    ],
)
def test_a_slow_plan_names_its_line_and_its_cause(op, cause):
    assert slowness(op, T=1, **{"N" if op is not in_place else "K": 64}) == ""
    assert re.search(rf"(?s){cause}.*test_transforms.py.*(y\[t, \w\] =|counts)", slowness(op))


def test_a_table_from_before_the_passes_keeps_its_other_kernels(tmp_path, monkeypatch):
    """Stage 0 then ran its second product as a side sum, and it still can."""

    @ow.op
    def mlp(x: ow.In = F[T, K], w: ow.In = F[2 * N, K], down: ow.In = F[K, N]):
        h, y = ow.temp(F[T, N]), ow.empty(F[T, K])
        for t, n in ow.grid(T, N):
            h[t, n] = ow.sum(x[t, k] * w[n, k] for k in ow.span(K)) * ow.sum(x[t, k] * w[N + n, k] for k in ow.span(K))
        for t, k in ow.grid(T, K):
            y[t, k] = ow.sum(h[t, n] * down[k, n] for n in ow.span(N))
        return y

    stored = (ROOT / "tests/fixtures/tuning_v1_mlp.json").read_text()
    (entry,) = json.loads(stored)["entries"]
    assert json.loads(stored)["spec"] == fingerprint(mlp._spec.sample_bodies)
    (tmp_path / "table.json").write_text(stored)
    monkeypatch.setenv("OPWEAVE_TUNING_DIR", str(tmp_path))
    with warnings.catch_warnings(action="error"):
        program = planned(mlp, T=8)
    assert program.origin.endswith("table.json")
    stages = table_format.choice_record(program.choice)["stages"]
    assert stages == entry["stages"]


def test_logits_are_never_stored():
    case = Case(fused.loss, T=4096, N=128256)
    program, sizes = planned(case.op, T=4096, N=128256), bind(case.op._spec, case.arguments("meta")).sizes
    temps = [tensor for tensor in program.arguments.tensors if tensor.role == "temp"]
    assert sum(prod(evaluate(size, sizes) for size in one.shape) * one.element.size for one in temps) < 64 * 2**20


@pytest.mark.parametrize(
    "op",
    [
        *(
            op
            for op in rows.IN_TORCH
            if op not in (rows.histogram, rows.scaled_columns, rows.pooled, rows.column_moments)
        ),
        fused.two_weights,
        fused.stored_halves,
        fused.with_its_input,
    ],
    ids=by_name,
)
def test_one_kernel_and_no_scratch(op):
    program = planned(op)
    assert len(program.kernels) == 1
    assert not [tensor.name for tensor in program.arguments.tensors if tensor.role == "temp"]


@pytest.mark.parametrize("spelling", ["inside", "outside", "logsumexp", "masked"])
def test_a_logsumexp_comes_with_the_attention(spelling):
    main, _merge = planned(fused.ATTENTION[spelling]).kernels
    assert (main.config.FORM, len(main.stages)) == ("chain_warpgroups", 2)


def test_a_size_is_planned_for_its_hint():
    def batched(usual):
        count = ow.Size(runtime=True, usual=usual)

        @ow.op
        def product(x: ow.In = F[count, T, K], w: ow.In = F[count, N, K]):
            y = ow.empty(F[count, T, N])
            for b, t, n in ow.grid(count, T, N):
                y[b, t, n] = ow.sum(x[b, t, k] * w[b, n, k] for k in ow.span(K))
            return y

        return planned(product, T=64, N=128).kernels[0].config

    assert batched(1).split > 1 == batched(512).split
    with pytest.raises(ow.SpecError, match="usual takes a positive"):
        ow.Size(usual=0)


@pytest.mark.parametrize("op", [rows.scaled_columns, rows.pooled, rows.column_moments], ids=by_name)
def test_columns_are_reduced_in_parts_with_one_pass_of_wide_loads(op):
    parts, *others = planned(op).kernels
    assert all(store.tensor.name.startswith("partial") for store in parts.stages) and parts.config.width > 1
    assert not any(store.tensor.name.startswith("partial") for kernel in others for store in kernel.stages)


def test_a_team_follows_a_rows_run_time_length():
    @ow.op
    def centred(x: ow.In = rows.F[rows.B, rows.T]):
        y = ow.empty(rows.F[rows.B, rows.T])
        for b, t in ow.grid(rows.B, rows.T):
            y[b, t] = x[b, t] - ow.amax(x[b, j] for j in ow.span(rows.T))
        return y

    short, long = (planned(centred, B=4096, T=length).kernels[0].config.members for length in (100, 8000))
    assert short <= 16 and long >= 128
