"""The forms of `chain` compile for devices that are not here."""

import platform
import re

import pytest

from chains import GIVEN, WARP_CONFIGS, WARPGROUP_CONFIGS, banded, perceptron, quantized_cache, scaled_by_token
from opweave.codegen.target import TARGETS
from opweave.ops.built_in import BUILT_IN
from opweave.runtime import nvrtc, spirv
from opweave.runtime.op import program_for
from opweave.schedules.choices import Choice, Overrides
from opweave.testing import Case
from paged_attention import paged_attention
from products import named

ATTENTION = BUILT_IN["cached_attention"]
EVERYTHING = {**GIVEN, "attention_bias": "given", "head_sink": "given", "position_ids": "given", "softcap": 30.0}
CASES = [
    ("sm_90a", Case(ATTENTION, **GIVEN)),
    pytest.param("sm_90a", Case(ATTENTION, **GIVEN, S=512, D=256), marks=pytest.mark.slow),
    pytest.param(
        "sm_90a", Case(ATTENTION, **EVERYTHING, S=512, D=80, PAIRS=8, F="f16", query="odd"), marks=pytest.mark.slow
    ),
    pytest.param("sm_90a", Case(perceptron, M=4096), marks=pytest.mark.slow),
    ("sm_90a", Case(banded)),
    ("sm_90a", Case(quantized_cache)),
    ("sm_90a", Case(paged_attention)),
    ("sm_90a", Case(BUILT_IN["paged_attention"], T=2048, cu_seqlens_q="given", sinks="given", return_lse=True)),
    ("sm_90a", Case(BUILT_IN["latent_attention"])),
    ("sm_90a", Case(BUILT_IN["paged_attention"], T=2048, cu_seqlens_q="given", CACHE="e4m3")),
    ("sm_90a", Case(BUILT_IN["dense_attention"], S=2048, D=64, DV=64)),
    ("sm_90a", Case(scaled_by_token, K=128, N=128)),
    ("sm_80", Case(BUILT_IN["paged_attention"], CACHE="e4m3")),
    ("sm_80", Case(ATTENTION, **GIVEN, S=512)),
    ("sm_80", Case(ATTENTION, **EVERYTHING, F="f32", D=64, PAIRS=32)),
    ("sm_120", Case(ATTENTION, D=256)),
]


def assert_compiles_well(program):
    report = nvrtc.build(program.source(), program.target.arch)[1]
    assert "chain" in [kernel.schedule for kernel in program.kernels] and "serialized" not in report
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= 96


@pytest.mark.parametrize(("arch", "case"), CASES, ids=repr)
def test_cuda_compiles(arch, case):
    assert_compiles_well(program_for(case.op, case.arguments("meta"), TARGETS[arch]))


@pytest.mark.parametrize("config", [*WARP_CONFIGS[1:], *WARPGROUP_CONFIGS[1:]], ids=named)
def test_a_config_compiles(config):
    arguments, overrides = Case(ATTENTION, S=512).arguments("meta"), Overrides(choice=Choice(0, ((0, config),)))
    assert_compiles_well(program_for(ATTENTION, arguments, TARGETS["sm_90a"], overrides))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's SYCL runtime is for x86-64")
def test_sycl_compiles_for_xpu():
    program = program_for(ATTENTION, Case(ATTENTION, **GIVEN, F="f32", D=256).arguments("meta"), TARGETS["xpu"])
    modules = b"".join(spirv.build(program.source()))
    assert [kernel.skeleton.name for kernel in program.sources] == ["ChainWarps", "ChainMerge", "ChainJoin"]
    assert all(f"__sycl_kernel_{kernel.name}".encode() in modules for kernel in program.sources)
