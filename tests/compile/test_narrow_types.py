"""Kernels on narrow types compile for devices that are not here, and take the forms that they should."""

import platform
import re

import pytest

from nf4_linear import nf4_linear
from opweave.codegen.target import TARGETS
from opweave.ops.built_in import BUILT_IN
from opweave.runtime import nvrtc, spirv
from opweave.runtime.op import program_for
from opweave.schedules.choices import NO_OVERRIDES, Overrides
from opweave.testing import Case
from products import NARROW_CALLS, NARROW_CONFIGS, with_last_config


def compiled(case, arch="sm_90a", overrides=NO_OVERRIDES):
    program = program_for(case.op, case.arguments("meta"), TARGETS[arch], overrides)
    report = nvrtc.build(program.source(), arch)[1]
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", report))) <= 64
    assert "serialized" not in report
    return program


@pytest.mark.parametrize(
    ("op", "settings", "instruction"),
    [
        (BUILT_IN["linear_int4"], {"zeros": "given", "W_SCALE": "f16"}, "k16.f32.bf16.bf16"),
        (BUILT_IN["linear_int8"], {"G": 4096, "activations": "int8", "zeros": "given"}, "k32.s32.s8.s8"),
        (BUILT_IN["linear_fp8"], {"G": 4096, "activations": "fp8"}, "k32.f32.e4m3.e4m3"),
        (BUILT_IN["linear_fp8"], {"B": 128, "activations": "fp8_groups", "F": "f16"}, "k32.f32.e4m3.e4m3"),
        (BUILT_IN["static_quant_linear"], dict.fromkeys(["x_scale", "x_offset", "w_offset"], "given"), "k32.s32.s8.s8"),
        (BUILT_IN["mxfp4_linear"], {}, "k16.f32.bf16.bf16"),
        (BUILT_IN["lora_linear_int4"], {"order": "given"}, "k16.f32.bf16.bf16"),
        (nf4_linear, {}, "k16.f32.bf16.bf16"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.slow
def test_the_compiler_finds_the_tensor_core_type(op, settings, instruction):
    source = compiled(Case(op, T=2048, **settings)).source()
    assert instruction in source and "RIGHT_BOXED = true" in source and "LEFT_BOXED = true" in source
    for arch, tokens in (("sm_90a", 1), ("sm_80", 8), ("sm_80", 2048)):
        kernels = compiled(Case(op, T=tokens, **settings), arch).kernels
        assert max(kernels, key=lambda kernel: kernel.microseconds).schedule in ("stream", "tiled")


@pytest.mark.parametrize("number", range(len(NARROW_CALLS)), ids=list(NARROW_CALLS))
def test_each_way_through_the_ring_compiles(number):
    name, settings = list(NARROW_CALLS.values())[number]
    case = Case(BUILT_IN[name], T=100, K=1216, N=448, **settings)
    choice = with_last_config(case, NARROW_CONFIGS[(number + 1) % len(NARROW_CONFIGS)])
    assert "NarrowProducts {" in compiled(case, overrides=Overrides(choice=choice)).source()


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name.startswith("quantize")])
def test_the_quantizers_compile(name):
    assert {kernel.schedule for kernel in compiled(Case(BUILT_IN[name]), "sm_100").kernels} == {"loops"}


def test_int4_is_decoded_in_pairs():
    source = compiled(Case(BUILT_IN["linear_int4"], T=1, zeros="given", W_SCALE="f16"), "sm_80").source()
    assert re.search(r"return decoded<bf16>\(fields<.*, 32>.*\) \* splat_stored<bf16, 32>", source)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's SYCL runtime is for x86-64")
@pytest.mark.parametrize(("name", "tokens"), [("linear_int4", 1), ("static_quant_linear", 2048), ("mxfp4_linear", 16)])
def test_sycl_compiles_for_xpu(name, tokens):
    program = program_for(BUILT_IN[name], Case(BUILT_IN[name], T=tokens).arguments("meta"), TARGETS["xpu"])
    assert f"__sycl_kernel_{program.sources[-1].name}".encode() in b"".join(spirv.build(program.source()))
