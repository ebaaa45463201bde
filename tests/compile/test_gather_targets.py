"""Sorts, gathers and private temps compile for devices that are not here."""

import platform
import re

import pytest

from embedding_gradient import embedding_gradient
from opweave.codegen.target import TARGETS
from opweave.ops.built_in import BUILT_IN
from opweave.runtime import nvrtc, spirv
from opweave.runtime.op import program_for
from opweave.testing import Case

CASES = [
    ("sm_90a", Case(BUILT_IN["hash_codes"], F="f32")),
    ("sm_90a", Case(BUILT_IN["bucket_sums"], Q=4096, K=4096)),
    ("sm_80", Case(BUILT_IN["weighted_bucket_sums"], Q=4096, K=4096, F="f32", WEIGHT="f32")),
    ("sm_100", Case(embedding_gradient)),
]


@pytest.mark.parametrize(("arch", "case"), CASES, ids=repr)
def test_cuda_compiles_with_everything_in_registers(arch, case):
    report = nvrtc.build(program_for(case.op, case.arguments("meta"), TARGETS[arch]).source(), arch)[1]
    assert set(re.findall(r"(\d+) bytes stack frame", report)) == {"0"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's SYCL runtime is for x86-64")
def test_sycl_compiles_for_xpu():
    program = program_for(embedding_gradient, Case(embedding_gradient).arguments("meta"), TARGETS["xpu"])
    modules = b"".join(spirv.build(program.source()))
    assert [f"__sycl_kernel_{kernel.name}".encode() in modules for kernel in program.sources] == [True, True]
