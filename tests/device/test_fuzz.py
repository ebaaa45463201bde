"""Seeded and quick. `opweave fuzz` runs longer."""

import re
import runpy

import pytest

from add_rms_norm import add_rms_norm
from moe_gelu import moe_gelu
from opweave.codegen import function
from opweave.ops import BUILT_IN
from opweave.testing import MismatchError, fuzz

OPS = [*BUILT_IN.values(), moe_gelu, add_rms_norm]
SPEC = """
import opweave as ow
N = ow.Size()
@ow.op
def difference(x: ow.In = ow.f32[N], y: ow.In = ow.f32[N]) -> ow.Out:
    out = ow.empty(ow.f32[N])
    for n in ow.span(N):
        out[n] = x[n] - y[n]
    return out
"""


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.__name__)
def test_fuzz(device, op):
    assert fuzz(op, device, variants=5, seed=1, shrink=False) >= 5


@pytest.mark.parametrize("schedule", ["stream", "tiled", "loops"])
@pytest.mark.parametrize("name", ["add_lora", "lora_linear", "bgmv_shrink", "sgemm_lora_b_fwd"])
def test_fuzz_gpu_forms(device, name, schedule):
    assert fuzz(BUILT_IN[name], device, variants=3, seed=2, schedule=schedule, gpu_forms=True, shrink=False) >= 3


def test_a_wrong_kernel_is_caught_and_comes_with_a_script(cpu, tmp_path, monkeypatch):
    (tmp_path / "spec.py").write_text(SPEC)
    monkeypatch.setitem(function._SIGNS, "sub", "+")
    with pytest.raises(MismatchError, match="elements are wrong") as raised:
        fuzz(runpy.run_path(str(tmp_path / "spec.py"))["difference"], variants=1)
    script = re.search(r"(?s)from opweave.*", str(raised.value))[0]
    with pytest.raises(MismatchError):
        exec(script, {})
    monkeypatch.undo()
    exec(script, {})
