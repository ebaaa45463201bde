"""The compiler and its cache, from fresh processes."""

import os
import signal
import subprocess
import sys

import pytest

CALL = """
import os, sys, torch
from opweave import lora

def call():
    x, a, out = (torch.ones(shape, device=sys.argv[1]) for shape in ((2, 8), (1, 4, 8), (2, 4)))
    lora.bgmv_shrink(x, a, out, torch.tensor([0, -1], device=sys.argv[1]))
    assert out.tolist() == [[8] * 4, [0] * 4]
"""
NO_COMPILER = """
from opweave.runtime import nvrtc, spirv
nvrtc.build = spirv.build = None
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(folder):
    def start(code, device="cpu", **environment):
        environment = os.environ | {"OPWEAVE_CACHE_DIR": str(folder), **environment}
        command = [sys.executable, *(code if isinstance(code, list) else ["-c", code, device])]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return start


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    return output


def test_importing_compiles_and_loads_nothing(start, folder):
    finish(start("import sys; from opweave import lora; assert not {'dpctl', 'cupy', 'hypothesis'} & set(sys.modules)"))
    assert not folder.exists()


@pytest.mark.slow
def test_eight_processes_at_once_and_then_damage(device, start, folder):
    for process in [start(CALL + "call()", device) for _ in range(8)]:
        finish(process)
    (entry,) = folder.iterdir()
    finish(start(CALL + NO_COMPILER + "call()", device))
    whole = entry.read_bytes()
    for damaged in (whole[: len(whole) // 2], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        entry.write_bytes(damaged)
        finish(start(CALL + "call()", device))
        assert entry.read_bytes() != damaged


@pytest.mark.slow
def test_a_process_killed_while_writing(device, start, folder):
    die = """
import pathlib
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)
"""
    finish(start(CALL + die + "call()", device), -signal.SIGKILL)
    assert [path.suffix for path in folder.iterdir()] == [".partial"]
    finish(start(CALL + "call()", device))


def test_a_cache_folder_that_cannot_be_made(device, start, folder):
    folder.write_text("a file is in the way, which stops root too")
    assert "cannot write to its kernel cache" in finish(start(CALL + "call()", device))


@pytest.mark.slow
def test_forks(cpu, start):
    code = """
import threading
torch.set_num_threads(1)  # OpenMP itself does not survive a fork

def in_child():
    if (child := os.fork()) == 0:
        call()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

in_child()
call()
x, a, out = torch.ones(512, 8), torch.ones(1, 4, 8), torch.ones(512, 4)
stop = threading.Event()

def busy():
    while not stop.is_set():
        lora.bgmv_shrink(x, a, out, torch.zeros(512, dtype=torch.int64))

(thread := threading.Thread(target=busy)).start()
try:
    for _ in range(5):
        in_child()
finally:
    stop.set()
"""
    finish(start(CALL + code, SYCL_CPU_NUM_CUS="2"))


@pytest.mark.slow
def test_nothing_compiles_after_warming(device, start):
    sizes = ["K=256", "slices=128,128", "ranks=absent", "scales=absent", "plan=plan"]
    assert "programs for add_lora" in finish(start(["-m", "opweave", "warm", "add_lora", *sizes, "--device", device]))
    code = """
for tokens, slots in zip((1, 2, 15, 16, 17, 129, 1601, 5000), (1, 2, 300, 4, 4, 4, 4, 4)):
    shapes = (tokens, 256), (tokens, 256), (slots, 32, 256), (slots, 256, 16)
    y, x, a, b = (torch.ones(shape, device=sys.argv[1]).bfloat16() for shape in shapes)
    plan = lora.route(torch.zeros(tokens, dtype=torch.int64, device=sys.argv[1]), slots)
    lora.add_lora(y, x / 256, a, b, plan, slices=(128, 128))
    assert (y == 17).all()
"""
    finish(start(CALL + NO_COMPILER + code, device))


def test_a_missing_back_end_names_the_install_command(device, start):
    output = finish(start(CALL + "sys.modules.update(dpctl=None, cupy=None); call()", device), 1)
    assert "BackendError" in output
    assert f'pip install ".[{"sycl" if device == "cpu" else "cuda"}]"' in output


@pytest.mark.slow
def test_an_unknown_jit_library_is_tested_in_a_process_of_its_own(cpu, start, folder):
    unknown = "from opweave.runtime import spirv, sycl_jit; sycl_jit.KNOWN_VERSIONS = ('1.0',)\n"
    broken = "spirv.wheel_file = lambda package, name: 'libm.so.6'; spirv.compiler()"
    assert "failed its self-test" in finish(start(CALL + unknown + broken), 1)
    finish(start(CALL + unknown + "call()"))
    assert len(list(folder.iterdir())) == 2  # the passed test and the kernel


def test_a_wrong_compiler_setting(cpu, start):
    assert "'gcc-0', which is not a program" in finish(start(CALL + "call()", OPWEAVE_SYCL_COMPILER="gcc-0"), 1)


@pytest.mark.slow
def test_doctor_bench_and_cache(device, start):
    assert f"{device}" in (doctor := start(["-m", "opweave", "doctor"]).communicate()[0])
    assert "ok, add_lora is right" in doctor
    assert "| Copy | opweave | Ratio |" in finish(
        start(["-m", "opweave", "bench", "add_lora", "T=40", "K=256", "N=96", "--device", device])
    )
    assert "0 entries, 0.0 MB" in finish(start(["-m", "opweave", "cache", "--clear"]))
