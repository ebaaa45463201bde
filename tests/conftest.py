import os
import platform
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from helpers import UPSTREAM
from opweave.codegen.target import TARGETS
from opweave.runtime.backend import backend_for
from opweave.runtime.binding import bind
from opweave.runtime.op import Op, program_for
from opweave.runtime.overloads import empty_results
from opweave.runtime.routing import route_rows
from opweave.testing import evaluate, forcing

SYCL = pytest.mark.skipif(platform.machine() != "x86_64", reason="Intel's SYCL runtime is for x86-64")
CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
collect_ignore = ["hosts", "hub"]  # those have environments of their own, and these download a model
collect_ignore += [] if UPSTREAM.is_dir() else ["device/test_upstream.py"]


def pytest_configure(config):
    os.environ.setdefault("OPWEAVE_CACHE_DIR", str(config.cache.mkdir("kernels")))
    os.environ["OPWEAVE_TUNING_DIR"] = str(config.cache.mkdir("no-tables"))
    os.environ.pop("OPWEAVE_CHECK", None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[pytest.param("cpu", marks=SYCL), pytest.param("cuda", marks=CUDA)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cpu", marks=SYCL)])
def cpu(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=CUDA)])
def cuda(request):
    return request.param


@pytest.fixture
def hopper(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    return cuda


@pytest.fixture
def few_processors(hopper, monkeypatch):
    """So that each block takes many tiles."""
    backend = backend_for(torch.device(hopper, 0))
    monkeypatch.setattr(backend, "target", replace(backend.target, processors=2))
    return hopper


@pytest.fixture(
    params=[
        *(pytest.param(f"cpu-{schedule}", marks=SYCL) for schedule in ("stream", "loops")),
        *(pytest.param(f"emulated-{schedule}", marks=SYCL) for schedule in ("stream", "tiled")),
        *(pytest.param(f"cuda-{schedule}", marks=CUDA) for schedule in ("stream", "tiled", "loops")),
    ]
)
def scheduled(request):
    """A device, with one schedule forced on it."""
    place, schedule = request.param.split("-")
    with forcing(schedule, gpu_forms=place == "emulated"):
        yield "cuda" if place == "cuda" else "cpu"


@pytest.fixture(
    params=[pytest.param("cpu", marks=SYCL), pytest.param("emulated", marks=SYCL), pytest.param("cuda", marks=CUDA)]
)
def any_form(request):
    """A device, or the CPU running the GPU forms, with the planner's own choices."""
    with forcing(gpu_forms=request.param == "emulated"):
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(params=[pytest.param("cpu", marks=SYCL), pytest.param("cuda", marks=CUDA)])
def gpu_form(request):
    """A GPU, or the CPU running the GPU forms."""
    with forcing(gpu_forms=request.param == "cpu"):
        yield request.param


@pytest.fixture(params=[pytest.param("evaluator", marks=SYCL), pytest.param("cuda", marks=CUDA)])
def evaluated(request, monkeypatch):
    """A GPU, or the CPU with the float64 evaluator in the place of new kernels, which take seconds to compile."""
    used, compiled = set(), Op._prepare

    def prepare(op, given):
        def run(arguments, *_):
            results, binding = evaluate(op, *arguments), bind(op._spec, arguments)
            for tensor in (one for one in binding.body.tensors if one.role == "inout"):
                binding.views[tensor.name][0].logical().copy_(results[tensor.name].value)
            outputs = empty_results(op._spec, arguments)
            for tensor, output in zip(binding.body.outputs, outputs):
                output.copy_(results[tensor.name].value if tensor.name in results else 0)
            return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

        used.add(op)
        assert program_for(op, given, TARGETS["sm_90a"]).units  # or only a GPU would find what cannot be planned
        return compiled(op, given) if op is route_rows else SimpleNamespace(run=run)

    if request.param == "evaluator":
        monkeypatch.setattr(Op, "_prepare", prepare)
    yield "cuda" if request.param == "cuda" else "cpu"
    for op in used:
        op._calls.clear()
