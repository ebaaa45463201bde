"""Kernels compile for devices that are not here."""

import platform
import re

import pytest

import opweave as ow
from add_rms_norm import add_rms_norm
from moe_gelu import moe_gelu
from opweave import lora
from opweave.bench.gallery_workload import IN_ORDER
from opweave.codegen.target import TARGETS
from opweave.ops.built_in import BUILT_IN
from opweave.runtime import nvrtc, spirv
from opweave.runtime.op import program_for
from opweave.schedules.choices import Choice, Overrides
from opweave.testing import Case
from products import CONFIGS, batched, gated, matmul, named

CASES = [
    *(Case(op, T=tokens) for name, op in BUILT_IN.items() if name in lora.__all__ for tokens in (8, 2048)),
    Case(
        BUILT_IN["add_lora"],
        T=128,
        R=64,
        F="f16",
        a="tuple",
        b="tuple+transposed",
        ranks="given",
        scales="short",
        plan="bare",
    ),
    Case(BUILT_IN["add_lora"], T=128, F="f32"),
    Case(BUILT_IN["add_lora"], T=2048, K=2049, slices=(2049,)),
    Case(BUILT_IN["lora_linear"], T=128, R=64, b="transposed", bias="given", ranks="given", column_scales="given"),
    Case(moe_gelu, T=4096, K=4096, N=4096, E=8),
    Case(add_rms_norm, N=4096),
]


def planned(case, arch):
    return program_for(case.op, case.arguments("meta"), TARGETS[arch])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", pytest.param("sm_100", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_cuda_compiles(case, arch):
    program = planned(case, arch)
    cubin, report = nvrtc.build(program.source(), arch)
    assert all(kernel.name.encode() in cubin for kernel in program.sources)
    spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", report)]
    assert len(spills) == len(program.sources)
    assert max(spills) <= 64


@pytest.mark.parametrize(
    ("name", "tokens"), [("experts_with_lora", 8), ("experts_with_lora", 4096), ("experts_int4", 8)]
)
def test_products_by_key_keep_to_registers(name, tokens):
    groups = {"gate_up_G": 128, "down_G": 128} if "int4" in name else {}
    program = planned(Case(BUILT_IN[name], T=tokens, **groups), "sm_90a")
    assert "keyed_warpgroups" in [kernel.config.FORM for kernel in program.kernels if kernel.config]
    report = nvrtc.build(program.source(), "sm_90a")[1]
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= 64


@pytest.mark.parametrize("exhibit", IN_ORDER, ids=lambda one: one.name)
def test_steps_and_rankings_keep_to_registers(exhibit):
    report = nvrtc.build(planned(exhibit.case(), "sm_90a").source(), "sm_90a")[1]
    assert set(re.findall(r"(\d+) bytes stack frame", report)) == {"0"}


@pytest.mark.parametrize("config", CONFIGS, ids=named)
def test_the_warpgroup_form_compiles(config):
    op, overrides = BUILT_IN["lora_linear"], Overrides(choice=Choice(0, ((1, config),)))
    program = program_for(op, Case(op, T=300, bias="given").arguments("meta"), TARGETS["sm_90a"], overrides)
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", nvrtc.build(program.source(), "sm_90a")[1]))) <= 64


@pytest.mark.parametrize("op", [matmul, gated, batched], ids=lambda op: op.__name__)
def test_a_dense_product_takes_warpgroups_on_sm_90_alone(op):
    hopper, ampere = (planned(Case(op, M=4096), arch).source() for arch in ("sm_90a", "sm_80"))
    assert "wgmma" in hopper and "cp.async.bulk.tensor" in hopper and "wgmma" not in ampere
    assert "serialized" not in nvrtc.build(hopper, "sm_90a")[1]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's SYCL runtime is for x86-64")
@pytest.mark.parametrize("case", CASES[:2] + CASES[2:3] + CASES[-8:], ids=repr)
def test_sycl_compiles_for_xpu(case):
    program = planned(case, "xpu")
    modules = b"".join(spirv.build(program.source()))
    assert all(f"__sycl_kernel_{kernel.name}".encode() in modules for kernel in program.sources)


def test_the_cuda_back_end_imports_without_a_gpu():
    from opweave.runtime import cuda, tensor_maps

    assert cuda.encoder is tensor_maps.encoder


def test_rows_that_two_run_time_sizes_count():
    """Their number needs 64 bits as far as the types tell, and a block keeps each row's in shared memory."""
    B, S, K = ow.Size(runtime=True), ow.Size(runtime=True), ow.Size()

    @ow.op
    def linear(x: ow.In = ow.bf16[B * S, K], w: ow.In = ow.bf16[K, K], batch: ow.Int = B) -> ow.Out:
        y = ow.empty(ow.bf16[B * S, K])
        for m, n in ow.grid(B * S, K):
            y[m, n] = ow.sum(x[m, k] * w[n, k] for k in ow.span(K))
        return y

    arguments = Case(linear, B=4, S=2048, K=4096).arguments("meta")
    (source,) = program_for(linear, arguments, TARGETS["sm_90a"]).units
    assert nvrtc.build(source, "sm_90a")[0]
