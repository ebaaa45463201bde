"""The sweep: what it stores, what it drops, and how it stops."""

import json
import math
import runpy
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

import opweave as ow
from helpers import add_lora_oracle, assert_exact, lora_inputs
from opweave import lora, tune
from opweave.bench.gallery_workload import specs
from opweave.codegen.target import TARGETS
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.backend import backend_for
from opweave.runtime.op import program_for
from opweave.testing import Case, check
from opweave.tune.cells import cells_of
from opweave.tune.journal import Journal

SPEC = """
import opweave as ow
T, N = ow.Size(runtime=True), ow.Size(example=300)
@ow.op
def double(x: ow.In = ow.f32[T, N]) -> ow.Out:
    out = ow.empty(ow.f32[T, N])
    for t, n in ow.grid(T, N):
        out[t, n] = 2 * x[t, n]
    return out
"""
# Workers import this at their start. It spoils the kernels of three block sizes, each in its own way.
FAULTS = """
import dataclasses, re
from opweave.schedules.loops.map_plan import MapPlan
render = MapPlan.render
FAULTS = {
    512: "*(volatile float*)(i64(args.T_) * 4) = 0;",
    128: "while (*(volatile const float*)args.x_ < 1e9f) {}",
    64: "if (point == 777) return;",
}
def faulty(planned, name, arguments):
    kernel = render(planned, name, arguments)
    fault = FAULTS.get(planned.config.threads, "")
    hooks = re.sub(r"void run\\(.*\\{", lambda found: found[0] + fault, kernel.hooks)
    return dataclasses.replace(kernel, hooks=hooks)
MapPlan.render = faulty
"""


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_TUNING_DIR", str(tmp_path / "tables"))
    yield tmp_path / "tables"
    BUILT_IN["add_lora"]._forget_plans()


def origin(op, device, arguments):
    return program_for(op, arguments, backend_for(torch.device(device)).target).origin


@pytest.mark.slow
def test_later_calls_use_what_a_sweep_found(device, tables):
    op, (y, x, a, b), slots = (
        BUILT_IN["add_lora"],
        lora_inputs(device),
        torch.tensor([0, 1, 2, 3, -1, 0, 1, 2], device=device),
    )
    arguments, seen = (y, x, a, b, slots, (256,)), []
    assert origin(op, device, arguments) == "the cost model"
    result = tune.sweep(Case(op, T=8, K=256, slices=(256,)), device, width=1, progress=seen.append)

    (outcome,), (path,) = result.outcomes, result.tables
    assert result.finished and outcome.candidates > 2 and not outcome.dropped
    assert outcome.microseconds <= outcome.untuned_microseconds < math.inf
    assert seen[-1] == tune.Progress(cells=1, finished_cells=1, candidates=outcome.candidates)
    assert list(tables.iterdir()) == [path]
    assert origin(op, device, arguments) == f"the tuning table {path}"
    assert origin(op, device, (y[:1], x[:1], a, b, slots[:1], (256,))) == "the cost model"
    expected = add_lora_oracle(y, x, a, b, slots)
    lora.add_lora(y, x, a, b, slots)
    assert_exact(y, expected)


@pytest.mark.slow
def test_a_candidate_that_crashes_hangs_or_is_wrong_is_dropped(device, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.syspath_prepend(tmp_path)
    # A guard on each element leaves no choice of vectors, so that only the block's size varies.
    guarded = SPEC.replace("out[t, n] =", "with ow.when(x[t, n] < 1e9): out[t, n] =")
    exec(guarded, scope := {})  # as in a notebook, no worker could import it
    result = tune.sweep(Case(scope["double"], T=400, N=301, x="strided"), device, timeout=2, width=4)

    (outcome,) = result.outcomes
    reasons = {int(line.split("threads=")[1].split()[0]): line for line in outcome.dropped}
    assert "crashed" in reasons[512] or "illegal memory access" in reasons[512]
    assert "hung" in reasons[128]
    assert "MismatchError" in reasons[64]
    (entry,) = json.loads(result.tables[0].read_text())["entries"]
    assert result.finished and entry["stages"]["0"]["threads"] in (32, 256)


@pytest.mark.slow
def test_a_killed_sweep_leaves_the_old_table_and_resumes(cpu, tables, tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "spec.py").write_text(SPEC)
    command = [sys.executable, "-m", "opweave", "tune", f"{tmp_path}/spec.py:double", "--device", "cpu", "--width", "1"]
    subprocess.run([*command, "T=1"], check=True)
    (path,) = tables.iterdir()
    old = path.read_bytes()

    process = subprocess.Popen([*command, "T=8,100"])
    while len(journals := list((tmp_path / "cache/sweeps").iterdir())) < 2:
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    assert (list(tables.iterdir()), path.read_bytes()) == ([path], old)

    # Times that no run would measure show that the finished cell is not measured again.
    finished = max(journals, key=lambda journal: journal.stat().st_size)
    records = [json.loads(line) for line in finished.read_text().splitlines() if line]
    slowed = [[key, [[1e6 * time for time in times] for times in result]] for key, result in records]
    finished.write_text("".join(f"{json.dumps(record)}\n" for record in slowed) + '[[{"bo')
    subprocess.run([*command, "T=8,100"], check=True)
    entries = json.loads(path.read_text())["entries"]
    assert [float(entry["note"].split()[-1]) > 1e6 for entry in entries] == [False, True, False]
    assert [entry["rows"] for entry in entries] == [[0, 2], [3, 8], [65, 128]]
    assert entries[0] == json.loads(old)["entries"][0]
    assert not list((tmp_path / "cache/sweeps").iterdir())


def test_a_sweep_keeps_to_its_budget(device):
    start = time.monotonic()
    result = tune.sweep([Case(BUILT_IN["add_lora"], T=8, K=64 * n, N=96) for n in range(1, 30)], device, budget=3)
    assert time.monotonic() - start < 15  # the whole sweep takes minutes, and other tests may load the machine
    assert not result.finished


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"T": 0}, {}, "T is 0, which leaves nothing to time"),
        ({"N": 100, "slices": (64, 32)}, {}, "slices is"),
        ({}, {"budget": -1}, "budget is -1"),
        ({}, {"width": 1.5}, "width is 1.5"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cpu, tables, settings, options, message):
    with pytest.raises(ow.ArgumentError, match=message):
        tune.sweep(Case(BUILT_IN["add_lora"], **settings), cpu, **options)
    assert not tables.exists()


def test_a_journal_skips_a_line_that_is_nested_too_deeply(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path))
    (cell,) = cells_of([Case(BUILT_IN["add_lora"], T=8, K=64, N=96)], TARGETS["cpu"])
    Journal(cell, "cpu").add("measured", 1.5)
    (path,) = (tmp_path / "sweeps").iterdir()
    path.write_text("[" * 100_000 + path.read_text())
    assert Journal(cell, "cpu").get("measured") == 1.5


@pytest.mark.parametrize(("name", "sizes"), [("cumsum", {"B": 2, "D": 999}), ("best_words", {"T": 2, "V": 999})])
@pytest.mark.slow
def test_a_sweep_takes_scans_and_rankings(device, name, sizes):
    case = Case(specs()[name], F="f32", **sizes)
    result = tune.sweep(case, device, width=1)
    assert result.outcomes[0].candidates > 1 and not result.outcomes[0].dropped
    assert origin(case.op, device, case.arguments(device)) == f"the tuning table {result.tables[0]}"
    check(case.op, *case.arguments(device))
    case.op._forget_plans()


@pytest.mark.slow
def test_a_sweeps_tensors_for_experts_stay_small_in_f16(device):
    config = {"hidden_size": 512, "intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2}
    shards = {"tensor_parallel": 2, "expert_parallel": 2, "settings": {"F": "f16", "expert_map": "given"}}
    (case,) = tune.model_cases(config, ops=["experts"], tokens=[8], **shards)
    arguments = case.arguments(device)
    assert 0 < case.op(*arguments).abs().max() < 1000
    check(case.op, *arguments)


@pytest.mark.slow
def test_a_training_call_uses_what_another_process_has_tuned(device, tables, tmp_path):
    file = tmp_path / "spec.py"
    file.write_text(SPEC.replace("2 * x[t, n]", "x[t, n] * ow.sum(x[t, k] for k in ow.span(N))"))
    words = [f"{file}:double", "T=8", "--backward", "--device", device]
    subprocess.run([sys.executable, "-m", "opweave", "tune", *words, "--width", "1"], check=True)
    assert len([*tables.glob("*.json")]) == 2
    op, origins, prepare = runpy.run_path(str(file))["double"], {}, ow.Op._prepare

    def watched(op, arguments):
        origins[op.__name__] = origin(op, device, arguments)
        return prepare(op, arguments)

    with mock.patch.object(ow.Op, "_prepare", watched):
        op(torch.randn(8, 300, device=device, requires_grad=True)).sum().backward()
    assert len(origins) == 2 and all(one.startswith(f"the tuning table {tables}") for one in origins.values())
