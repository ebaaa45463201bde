from importlib import import_module

import bare

import pytest
import torch

from block import Block
from opweave.ops import lora as specs
from opweave.runtime.op import Op, current_overrides

if not bare.HOST:
    pytest.exit("these tests need vLLM or SGLang; `make test-hosts` runs them", returncode=4)
collect_ignore_glob = [f"test_{name}*.py" for name in ("vllm", "sglang") if name != bare.HOST]


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    module = import_module(f"{bare.HOST}_server")
    module.start(tmp_path_factory.mktemp("group") / "meeting")
    return module


@pytest.fixture
def gpu():
    if not bare.ON_GPU:
        pytest.skip("no CUDA device")


@pytest.fixture
def block():
    return Block()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def ran(monkeypatch):
    """The specs of LoRA and of experts that run, and whether each was batch-invariant."""
    found, run = [], Op._run

    def recording(op, *arguments, **keywords):
        if getattr(specs, op.__name__, None) is op or op.__name__.startswith("experts"):
            found.append(
                op.__name__ + ", invariant" * bool(current_overrides() and current_overrides().batch_invariant)
            )
        return run(op, *arguments, **keywords)

    monkeypatch.setattr(Op, "_run", recording)
    return found
