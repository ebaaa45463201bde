"""Schedules follow what a spec means, not how it is written or named."""

import re

import pytest

import opweave as ow
from add_rms_norm import add_rms_norm
from helpers import ROOT
from moe_gelu import moe_gelu
from opweave import lora
from opweave.codegen.target import TARGETS
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.op import program_for
from opweave.schedules.choices import Overrides
from opweave.testing import Case

T, L, K, N = ow.Size(runtime=True), ow.Size(runtime=True), ow.Size(example=4096), ow.Size(example=1024)
F = ow.DType()


def program(op, arch="sm_90a", **settings):
    return program_for(op, Case(op, **settings).arguments("meta"), TARGETS[arch])


def schedules(op, arch="sm_90a", **settings):
    return [kernel.schedule for kernel in program(op, arch, **settings).kernels if kernel.schedule != "group"]


@ow.op
def plain(y: ow.InOut = F[T, N], x: ow.In = F[T, K], w: ow.In = F[L, N, K], slot: ow.In = ow.index(L)[T]):
    for t, n in ow.grid(T, N):
        y[t, n] += ow.sum(x[t, k] * w[slot[t], n, k] for k in ow.span(K))


@ow.op
def reordered(p: ow.InOut = F[T, N], q: ow.In = F[T, K], r: ow.In = F[L, N, K], s: ow.In = ow.index(L)[T]):
    for j in ow.span(N):
        for i in ow.span(T):
            p[i, j] = ow.sum(r[s[i], j, d] * q[i, d] for d in ow.span(K)) + p[i, j]


@ow.op
def accumulated(y: ow.InOut = F[T, N], x: ow.In = F[T, K], w: ow.In = F[L, N, K], slot: ow.In = ow.index(L)[T]):
    for k, n, t in ow.grid(K, N, T):
        y[t, n] += w[slot[t], n, k] * 0.5 * x[t, k]


@ow.op
def with_epilogue(y: ow.InOut = F[T, N], x: ow.In = F[T, K], w: ow.In = F[L, N, K], slot: ow.In = ow.index(L)[T]):
    for t, n in ow.grid(T, N):
        y[t, n] = ow.tanh(ow.sum(x[t, k] * w[slot[t], n, k] / 3 for k in ow.span(K))) * y[t, n]


@pytest.mark.parametrize("op", [reordered, accumulated, with_epilogue], ids=lambda op: op.__name__)
@pytest.mark.parametrize(
    ("tokens", "arch", "schedule"), [(8, "sm_90a", "stream"), (4096, "sm_90a", "tiled"), (64, "cpu", "stream")]
)
def test_reordering_loops_and_factors_keeps_the_schedule(op, tokens, arch, schedule):
    ours, original = (program(one, arch, T=tokens).kernels[-1] for one in (op, plain))
    assert (ours.schedule, ours.config) == (schedule, original.config)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name in lora.__all__])
def test_every_lora_op_takes_the_fast_schedules(name):
    fill = ["loops"] * (name == "sgemm_lora_a_fwd")
    products = 2 if name in ("add_lora", "lora_linear") else 1
    few, many = (schedules(BUILT_IN[name], T=tokens) for tokens in (8, 8192))
    assert few == fill + ["stream"] * products or (name, few) == ("lora_linear", ["stream", "tiled"])
    assert many[: len(fill)] == fill and set(many[len(fill) :]) <= {"tiled", "stream"}
    assert schedules(BUILT_IN[name], "cpu", T=4096) == fill + ["stream"] * products


def test_an_f32_buffer_keeps_the_tensor_cores():
    assert schedules(BUILT_IN["bgmv_expand"], T=8192, R=64, X="f32") == ["tiled"]


def test_f32_never_meets_tensor_cores():
    (kernel,) = program(plain, T=4096, F="f32").kernels[1:]
    assert kernel.schedule == "stream"
    assert "tensor cores take two f16 or two bf16" in kernel.refusals["tiled"]
    with pytest.raises(ow.ScheduleError, match="tensor cores take"):
        program_for(plain, Case(plain, F="f32").arguments("meta"), TARGETS["sm_90a"], Overrides("tiled"))


def test_the_examples_schedules():
    assert schedules(moe_gelu, T=4096, K=4096, N=4096, E=8) == ["tiled"]
    assert schedules(add_rms_norm, N=4096) == ["loops"]  # one kernel


def test_rows_are_sorted_once_and_only_without_a_plan():
    def kinds(**settings):
        return [kernel.schedule for kernel in program(BUILT_IN["add_lora"], **settings).kernels]

    assert kinds(T=128, plan="bare") == ["group", "stream", "stream"]
    assert kinds(T=128) == kinds(T=8, plan="bare") == ["stream", "stream"]


def test_source_depends_on_tokens_and_slots_only_by_their_buckets():
    assert program(BUILT_IN["add_lora"], T=300, L=33).source() == program(BUILT_IN["add_lora"], T=1000, L=300).source()


def test_scratch_is_tokens_by_slices_by_rank():
    (scratch,) = [tensor for tensor in program(BUILT_IN["add_lora"], T=4096).arguments.tensors if tensor.role == "temp"]
    assert [size.payload.name if size.op == "size" else size.payload for size in scratch.shape] == ["T", 3, 16]


@pytest.mark.parametrize(("tokens", "slices"), [(64, (3584, 512, 512)), (2048, (18944, 18944))])
def test_a_side_sum_that_may_be_long_gets_a_kernel_of_its_own(tokens, slices):
    sizes = {"T": tokens, "K": 3584, "slices": slices, "ranks": "given"}
    assert [program(BUILT_IN["lora_linear"], R=rank, **sizes).choice.body > 0 for rank in (16, 256)] == [False, True]


def test_one_unaligned_tensor_leaves_the_others_wide():
    details = program(BUILT_IN["add_lora"], x="odd").kernels[0].details
    assert [line.split(", ")[-1] for line in details if line[:2] in ("x:", "a:")] == [
        "unaligned (loaded as two vectors and shifted)",
        "16-byte accesses",
    ]


def test_the_compiler_and_the_templates_name_no_op():
    layers = [
        ROOT / "dsl/opweave" / layer
        for layer in ("lang", "ir", "analysis", "schedules", "codegen", "runtime", "reference")
    ]
    files = [
        path
        for folder in (ROOT / "templates", *layers)
        for path in folder.rglob("*")
        if path.suffix in (".py", ".h", ".j2")
    ]
    assert len(files) > 40
    assert [
        path.name
        for path in files
        if re.search(
            r"(?i)(?<![a-z])lora|[bs]gmv|sgemm|rms_norm|moe|gptq|awq|nf4|mxfp4|quant_linear|fp8_linear",
            path.read_text(),
        )
    ] == []
