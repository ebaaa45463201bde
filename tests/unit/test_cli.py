"""The commands that need no device."""

import signal
import subprocess
import sys
import tomllib
from functools import partial

import pytest

from helpers import ROOT
from opweave.cli import main
from opweave.cli.common import progress
from opweave.cli.samples import SAMPLES
from opweave.ops.built_in import BUILT_IN

WARM = ["warm", "--config", ROOT / "examples/llama-3-8b.json", "--rank", "16", "--host"]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["opweave", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or capsys.readouterr().out

    return run


def test_version(command):
    assert (
        command("--version")
        == f"opweave {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"
    )


def test_list(command):
    assert all(f"{name}(" in command("list") for name in BUILT_IN)
    assert "moe_gelu(x: F[T, K], w: F[E, N, K], expert: index(E)[T])" in command("list", ROOT / "examples/moe_gelu.py")


def test_explain_gives_the_choice_and_each_refusal(command):
    text = command("explain", f"{ROOT}/examples/moe_gelu.py:moe_gelu", "T=4096", "K=4096", "N=2048", "E=8")
    assert all(
        part in text
        for part in ("kernel 1: tiled", "rows grouped by expert[t]", "16-byte", "config:", "not stream", "not loops")
    )


def test_explain_says_whether_a_table_chose(command):
    assert "chosen by the tuning table" in command("explain", "lora_linear", "T=8", "slices=4096")
    assert "chosen by the cost model" in command("explain", "lora_linear", "T=8", "slices=4000")
    assert "cuBLAS: y = x @ weight.T" in command("explain", "lora_linear", "T=4096", "--arch", "sm_80")


def test_gen_writes_source_with_its_launch_recipe(command, tmp_path):
    command("gen", "add_lora", "slices=128,64", "F=f16", "--target", "sycl", "-o", tmp_path / "out.cpp")
    source = (tmp_path / "out.cpp").read_text()
    assert all(part in source for part in ("To launch", "f16* y_;", "N=192", "nd_range_kernel"))


def test_the_samples_are_current(command, tmp_path):
    assert f"{2 * len(SAMPLES)} samples" in command("gen", "--check", "-o", ROOT / "generated")
    assert "not current" in command("gen", "--check", "-o", tmp_path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["explain", "add_lorra"], "did you mean add_lora?"),
        (["explain", "nowhere.py:op"], "there is no file nowhere.py"),
        (["explain", ROOT / "examples/moe_gelu.py"], "moe_gelu.py:moe_gelu"),
        (["explain", "add_lora", "Q=3"], "add_lora has no Q; it has T, N"),
        (["explain", "add_lora", "T=many"], "T is 'many', expected a whole number"),
        (["explain", "add_lora", "T"], "expected NAME=VALUE"),
        (["explain", "add_lora", "F=f64"], "F is 'f64', expected bf16 or f16 or f32"),
        (["explain", "add_lora", "x=tuple"], "x cannot be 'tuple'"),
        (["explain", "add_lora", "--schedule", "fast"], "there is no schedule 'fast'"),
        (["gen", "add_lora", "--target", "hip"], "expected cuda or sycl"),
        (["gen", "add_lora", "--target", "sycl", "--arch", "sm_80"], "expected one of xpu, cpu"),
        (["warm"], "give either an OP with its sizes, or --host"),
        (["warm", "add_lora", "--host", "vllm"], "give either an OP with its sizes, or --host"),
        (["warm", "add_lora", "--rank", "16"], "need --config"),
        (["warm", "add_lora", "--fully-sharded"], "--fully-sharded needs --host"),
        (["warm", "add_lora", "N=100", "slices=64,32"], "slices is"),
        ([*WARM, "vllm", "--unfused"], "--unfused is transformers' layout"),
        ([*WARM, "vllm", "--tp", "2", "--ep", "2"], "has no experts for the expert-parallel size 2"),
        (["tune", "experts", "--ep", "2"], "--expert-parallel needs --config"),
        (["warm", "--host", "vllm", "--rank", "16"], "--host needs the model's --config"),
        ([*WARM, "vllm", "T=8"], "T cannot be given with --host"),
        ([*WARM, "vllm", "F=f64"], "F is 'f64', expected bf16 or f16 or f32"),
        ([*WARM, "vllm", "--tp", "3"], "num_attention_heads is 32, which the tensor-parallel size 3 does not divide"),
        ([*WARM, "vllm", "--tp", "32", "--fully-sharded"], "--rank is 16, which the tensor-parallel size 32"),
        ([*WARM, "sglang", "--fully-sharded"], "--fully-sharded is a layout of vllm"),
        (["tune"], "give one OP with its sizes, or a model's --config"),
        (["tune", "add_lora", "T=8,-1"], "T is -1"),
        (["tune", "add_lora", "--ranks", "8"], "--ranks needs --config"),
        (["tune", "--config", "nowhere"], "cannot read nowhere"),
        (["tune", "--config", ROOT / "examples/llama-3-8b.json", "--ranks", "8;16"], "--ranks is '8;16'"),
        (["tune", "--config", ROOT / "examples/llama-3-8b.json", "--tp", "5"], "num_attention_heads is 32"),
        (["tune", "bgmv_shrink", "--config", ROOT / "examples/llama-3-8b.json"], "ops holds 'bgmv_shrink'"),
        (["bench", "host", "--plot"], "--plot needs a suite with tokens"),
        (["bench", "--plot", "-o", "bench.txt"], "--output is bench.txt"),
        (["explain", "add_lora", "T=" + "-" * 10_000 + "1"], "expected a whole number"),
        (["gen"], "give either an OP"),
        (["run", "add_lora", "--device", "tpu"], "torch has no device tpu"),
    ],
)
def test_bad_input_is_one_line(command, words, message):
    error = command(*words)
    assert error.startswith("error: ")
    assert message in error


@pytest.mark.parametrize(
    ("encoding", "added", "message"),
    [
        ("utf-16", "", "If it is saved as UTF-16, save it as UTF-8"),
        ("utf-16-be", "", "If it is saved as UTF-16, save it as UTF-8"),
        ("latin-1", "name = 'caf\xe9'", "can't decode byte 0xe9"),
        ("utf-8", "def (", "invalid syntax"),
    ],
)
def test_a_spec_file_that_python_cannot_read(command, tmp_path, encoding, added, message):
    (tmp_path / "spec.py").write_text((ROOT / "examples/moe_gelu.py").read_text() + added, encoding)
    for words in (["list", tmp_path / "spec.py"], ["explain", f"{tmp_path}/spec.py:moe_gelu"]):
        error = command(*words)
        assert error.startswith(f"error: {tmp_path}/spec.py is not Python source in UTF-8") and message in error


def test_a_spec_file_as_windows_saves_it(command, tmp_path):
    (tmp_path / "spec.py").write_text((ROOT / "examples/moe_gelu.py").read_text(), "utf-8-sig", newline="\r\n")
    assert command("list", tmp_path / "spec.py") == command("list", ROOT / "examples/moe_gelu.py")


@pytest.mark.parametrize("name", ["quarter[/4]", "x[bold]", ":smile:"])
def test_a_terminal_shows_names_as_they_are(name, monkeypatch, capsys):
    for variable, value in {"FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(variable, value)
    with progress(f"compiling {name}", 2) as steps:
        steps.show(1, 2, name)
    assert f"compiling {name}, {name}" in capsys.readouterr().err


SLOW_WARM = """
import time
from opweave.cli import main
from opweave.runtime import backend

backend.compile_unit = lambda source, target: print(flush=True) or time.sleep(60)
main()
"""


def test_ctrl_c_stops_warm_without_waiting_for_the_compilers(device):
    words = [sys.executable, "-c", SLOW_WARM, "warm", "hash_codes", "--device", device]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as process:
        try:
            assert process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=10) == 130
        finally:
            process.kill()
        assert process.stderr.read().endswith("interrupted; what is compiled stays in the cache\n")


NORM = f"{ROOT}/tests/differentiated.py:layer_norm"


def test_explain_and_gen_take_the_ops_of_a_training_call(command):
    text = command("explain", "add_lora", "--backward", "--wrt", "x,y")
    assert "add_lora_backward_" in text and "add_lora on cuda" in text
    backward, saving = (command("gen", NORM, "--backward", *more) for more in ((), ["--saving"]))
    assert "The gradients of x, gain, bias in layer_norm" in backward and "layer_norm_saving_" in saving


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["explain", "add_lora", "--wrt", "x"], "--wrt needs --backward"),
        (["explain", "add_lora", "--backward", "--wrt", "plan"], "no float tensor 'plan'; it has y, x, a, b, scales"),
        (["explain", "add_lora", "--backward", "--wrt", "scales"], "scales is absent"),
        (["gen", "add_lora", "--backward", "--wrt", "y"], "this backward has no kernel"),
        (["gen", "add_lora", "--saving"], "need --backward"),
        (["explain", "hash_codes", "--backward"], "no result that can have a gradient"),
        (["bench", "lora", "--backward"], "not with a suite"),
        ([*WARM, "vllm", "--backward"], "a server does not train"),
    ],
)
def test_a_backward_that_cannot_be_had(command, words, message):
    assert message in command(*words)
