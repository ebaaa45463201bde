"""The XPU forms' warp primitives, on the CPU device's real sub-groups. Other tests emulate warps."""

import torch

import opweave as ow
from helpers import assert_exact, integers
from opweave.codegen.target import TARGETS
from opweave.runtime import op as runtime

T, N = ow.Size(runtime=True), ow.Size()


@ow.op
def row_sums(x: ow.In = ow.f32[T, N]) -> ow.Out:
    out = ow.empty(ow.f32[T])
    for t in ow.span(T):
        out[t] = ow.sum(x[t, n] for n in ow.span(N))
    return out


def test_a_reduction_over_real_sub_groups(cpu, monkeypatch):
    monkeypatch.setattr(runtime, "target_on", lambda *_: TARGETS["xpu"])
    x = integers(9, 128, dtype=torch.float32)
    assert "sub_group_size<32>" in runtime.program_for(row_sums, [x], TARGETS["xpu"]).source()
    assert_exact(row_sums(x), x.sum(1))
