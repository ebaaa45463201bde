import pytest
import torch

from add_rms_norm import add_rms_norm
from helpers import ROOT
from moe_gelu import moe_gelu


def test_moe_gelu(scheduled):
    x, w = torch.randn(150, 72, device=scheduled).half(), (torch.randn(3, 40, 72, device=scheduled) / 8).half()
    expert = torch.randint(3, (150,), device=scheduled)
    expected = torch.nn.functional.gelu(torch.einsum("tk,tnk->tn", x.double(), w.double()[expert]))
    torch.testing.assert_close(moe_gelu(x, w, expert).double(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("width", [7, 2049, 4096])
def test_add_rms_norm(any_form, width):
    x, residual, weight = (torch.randn(shape, device=any_form).bfloat16() for shape in ((5, width), (5, width), width))
    total = x + residual
    expected = torch.nn.functional.rms_norm(total.double(), [width], weight.double(), 1e-6)
    torch.testing.assert_close(add_rms_norm(x, residual, weight).double(), expected, rtol=2**-8 + 1e-5, atol=0)
    assert torch.equal(residual, total)


@pytest.mark.parametrize("name", ["moe_gelu", "add_rms_norm"])
def test_an_example_is_under_25_lines(name):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < 25
