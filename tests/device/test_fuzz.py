"""Seeded and quick. `opweave fuzz` runs longer."""

import itertools
import re
import runpy

import pytest

from add_rms_norm import add_rms_norm
from embedding_gradient import embedding_gradient
from helpers import slow_unless
from moe_gelu import moe_gelu
from opweave import lora
from opweave.codegen import function
from opweave.ops.built_in import BUILT_IN
from opweave.testing import MismatchError, fuzz
from paged_attention import paged_attention

# The ops that a spec with adapters makes with each view differ only in those, which the plain products cover.
WITH_ADAPTERS = "lora_linear_", "experts_with_lora_"
OPS = [
    *(op for name, op in BUILT_IN.items() if not name.startswith(WITH_ADAPTERS) or "int4" in name),
    moe_gelu,
    add_rms_norm,
    paged_attention,
    embedding_gradient,
]
QUICK = ("add_lora", "bucket_sums")
QUICK_FORMS = (("add_lora", "stream"), ("bgmv_shrink", "tiled"))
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


@pytest.mark.parametrize("op", [slow_unless(op.__name__ in QUICK, op) for op in OPS], ids=lambda op: op.__name__)
def test_fuzz(device, op):
    variants = 5 if device == "cuda" or op.__name__ in lora.__all__ else 3
    assert fuzz(op, device, variants=variants, seed=1, shrink=False) >= variants


NAMES = "add_lora", "lora_linear", "bgmv_shrink", "sgemm_lora_b_fwd", "static_quant_linear_int4", "linear_int4"
FORMS = [
    *itertools.product(NAMES, ("stream", "tiled", "loops")),
    ("cached_attention", "chain"),
    ("weighted_bucket_sums", "gather"),
]


@pytest.mark.parametrize(("name", "schedule"), [slow_unless(form in QUICK_FORMS, *form) for form in FORMS])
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
