"""vLLM's, SGLang's and YOSO's own files as second oracles. These tests are collected only where the files are."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from helpers import UPSTREAM, assert_exact, indices, integers
from opweave import lora, lsh


def vllm_data(tokens, width, slots, rank, _, dtype, kind, device):
    """In place of vLLM's generators. `kind` is "shrink", "expand" or a number of slices."""
    is_shrink, slices = kind == "shrink", kind if isinstance(kind, int) else 1
    shape = (slots, rank, width) if is_shrink else (slots, width, rank)
    weights = [integers(*shape, device=device, dtype=dtype) for _ in range(slices)]
    out = (
        torch.zeros(tokens, rank, device=device)
        if is_shrink
        else integers(tokens, width * slices, device=device, dtype=dtype)
    )
    return SimpleNamespace(
        inputs_tensor=integers(tokens, shape[2], device=device, dtype=dtype),
        lora_weights=weights if isinstance(kind, int) else weights[0],
        our_out_tensor=out,
        ref_out_tensor=out.clone(),
        token_lora_mapping=torch.randperm(tokens, device=device) % slots,
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_vllm_bgmv(device, dtype):
    helpers = SimpleNamespace(
        PunicaTensors=object,
        assert_close=assert_exact,
        generate_data=vllm_data,
        generate_data_for_expand_nslices=vllm_data,
    )
    with mock.patch.dict(
        sys.modules, {"tests.lora.utils": helpers, "vllm.lora.ops.xpu_ops": lora, "vllm.platforms": mock.Mock()}
    ):
        upstream = runpy.run_path(str(UPSTREAM / "vllm_xpu_bgmv_test.py"))
    grid = {"batches": 4, "num_loras": 4, "rank": 32, "hidden_size": 2049, "dtype": dtype, "device": device}
    upstream["check_bgmv_shrink"](**grid, scaling=0.5)
    upstream["check_bgmv_expand"](**grid, add_inputs=True)
    for slices in (2, 3):
        upstream["check_bgmv_expand_slice"](**grid, nslices=slices, add_inputs=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sglang_sgemm(device, dtype):
    upstream = runpy.run_path(str(UPSTREAM / "sglang_lora_ops.py"))
    x, a, b, base = (
        integers(*shape, device=device, dtype=dtype) for shape in ((40, 1024), (4, 96, 1024), (4, 192, 32), (40, 200))
    )
    metadata = [indices(values, dtype=torch.int64) for values in ([2, 0, 3, 1, 2], [1, 0, 30, 4, 2], [8, 0, 32, 5])]
    scales, offsets = torch.tensor([0.25, 1, 2, 0.5]), indices([0, 128, 160, 192])
    h = lora.sgemm_lora_a_fwd(x, a, *metadata, scales, 3)
    assert_exact(h, upstream["sgemm_lora_a_fwd"](x, a, *metadata, scales, 3))
    for start in (lambda: None, base.clone):
        assert_exact(
            lora.sgemm_lora_b_fwd(h, b, *metadata, offsets, start()),
            upstream["sgemm_lora_b_fwd"](h, b, *metadata, offsets, start()),
        )


@pytest.mark.parametrize(("setup", "name"), [("setup", "base"), ("setup_large", "large")])
def test_yosos_benchmark_class(device, setup, name):
    with mock.patch.dict(sys.modules, {"kernels": mock.Mock(), "kernels.benchmark": SimpleNamespace(Benchmark=object)}):
        benchmark = runpy.run_path(str(UPSTREAM / "yoso_benchmark.py"))["YosoBenchmark"]()
    benchmark.device, benchmark.kernel = device, lsh
    getattr(benchmark, setup)()
    getattr(benchmark, f"benchmark_{name}")()
    torch.testing.assert_close(benchmark.out, getattr(benchmark, f"verify_{name}")(), rtol=1e-4, atol=1e-4)
