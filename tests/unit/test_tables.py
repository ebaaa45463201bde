"""Tuning tables: the released format, the shipped files, and files that must be ignored."""

import json
from dataclasses import replace

import pytest

import opweave as ow
from helpers import ROOT
from opweave.codegen.target import TARGETS
from opweave.ir.fingerprint import fingerprint
from opweave.ops.built_in import BUILT_IN
from opweave.runtime import files, table_format, tables
from opweave.runtime.binding import bind
from opweave.runtime.op import program_for
from opweave.schedules.choices import NO_OVERRIDES, Overrides
from opweave.testing import Case
from opweave.tune import model_cases

H100 = TARGETS["sm_90a"]
FIXTURE = (ROOT / "tests/fixtures/tuning_v1.json").read_text()
WRITTEN = FIXTURE.replace('"crowd": 4, "rows": 16', '"crowd": 4, "rows": 16, "reach": 32')  # with the defaults
SLOW = {
    "form": "stream",
    "run": 4,
    "unroll": 1,
    "blocks": 4,
    "groups": 2,
    "column_warps": 8,
    "depth_warps": 1,
    "split": 1,
}
SHIPPED = sorted((ROOT / "generated/tuning").glob("*.json"))
T, K, N, F = ow.Size(runtime=True), ow.Size(example=1024), ow.Size(example=512), ow.DType()


def declare(factor=2):
    @ow.op
    def scaled_product(x: ow.In = F[T, K], w: ow.In = F[N, K], bias: ow.In = ow.optional(F[N])):
        y, z = ow.temp(F[T, N]), ow.empty(F[T, N])
        for t, n in ow.grid(T, N):
            y[t, n] = ow.sum(x[t, k] * w[n, k] for k in ow.span(K))
        for t, n in ow.grid(T, N):
            z[t, n] = factor * y[t, n] + (0 if bias is None else bias[n])
        return z

    return scaled_product


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_TUNING_DIR", str(tmp_path))
    return tmp_path


def planned(op, target=H100, overrides=NO_OVERRIDES, **settings):
    return program_for(op, Case(op, **settings).arguments("meta"), target, overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_of_version_1_opens_whole(folder, encoding):
    (folder / "any name.json").write_text(FIXTURE, encoding, newline="\r\n")
    op, entries = declare(), json.loads(WRITTEN)["entries"]
    for entry in entries:
        is_cpu = entry["stages"]["0"]["form"] == "stream_cpu"
        program = planned(
            op, replace(TARGETS["cpu"], device=H100.device) if is_cpu else H100, T=entry["rows"][0], bias="given"
        )
        assert program.origin == f"the tuning table {folder / 'any name.json'}"
        assert table_format.choice_record(program.choice)["stages"] == entry["stages"]
    forms = {stage["form"] for entry in entries for stage in entry["stages"].values()}
    assert forms == {"stream", "tiled", "tiled_warpgroups", "stream_cpu", "loops"}
    assert table_format.encode(table_format.decode(FIXTURE.encode())).decode() == WRITTEN


@pytest.mark.parametrize("other", [{"T": 20}, {"K": 2048}, {"F": "f16"}, {"x": "odd"}], ids=str)
def test_other_calls_go_to_the_cost_model(folder, other):
    (folder / "table.json").write_text(FIXTURE)
    assert planned(declare(), **{"T": 8} | other).origin == "the cost model"


def test_an_entry_serves_another_layout_that_has_none_of_its_own(folder):
    (folder / "b.json").write_text(FIXTURE)
    assert "b.json, from a call with other layouts" in planned(declare(), T=8, w="transposed").origin
    (folder / "c.json").write_text(FIXTURE.replace('"details": [1, 1]', '"details": [1, 0]'))
    tables.tables_in.cache_clear()
    assert planned(declare(), T=8, w="transposed").origin.endswith("c.json")


def test_a_close_relatives_table_is_a_hint(folder):
    op, h200 = declare(), replace(H100, device="NVIDIA H200")
    best = table_format.choice_record(planned(op, T=8).choice)["stages"]["0"]
    table = json.loads(FIXTURE)
    for config, origin in ((best | {"crowd": 16}, "as a hint from an NVIDIA H100"), (SLOW, "the cost model")):
        table["entries"][1]["stages"] = {"0": config}
        (folder / "table.json").write_text(json.dumps(table))
        tables.tables_in.cache_clear()
        assert origin in planned(declare(), h200, T=8).origin


def test_a_table_still_serves_after_a_body_is_added(folder):
    (folder / "table.json").write_text(FIXTURE)
    op = declare()

    @op.body
    def at_once(x, w, bias):
        z = ow.empty(F[T, N])
        for t, n in ow.grid(T, N):
            z[t, n] = 2 * ow.sum(x[t, k] * w[n, k] for k in ow.span(K)) + (0 if bias is None else bias[n])
        return z

    assert planned(op, T=8).origin.endswith("table.json")


def test_batch_invariance_uses_no_table(folder):
    (folder / "table.json").write_text(FIXTURE)
    assert planned(declare(), overrides=Overrides(batch_invariant=True), T=8).origin == "the cost model"


def test_names_and_loop_variables_are_no_part_of_a_spec():
    @ow.op
    def renamed(p: ow.In = F[T, K], q: ow.In = F[N, K], r: ow.In = ow.optional(F[N])):
        """A docstring."""
        u, v = ow.temp(F[T, N]), ow.empty(F[T, N])
        for i, j in ow.grid(T, N):
            u[i, j] = ow.sum(p[i, d] * q[j, d] for d in ow.span(K))
        for i, j in ow.grid(T, N):
            v[i, j] = 2 * u[i, j] + (0 if r is None else r[j])
        return v

    assert fingerprint(renamed._spec.sample_bodies) == json.loads(FIXTURE)["spec"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (FIXTURE[200:], "", "it is not JSON"),
        (FIXTURE, "[]", "format is missing"),
        ('"details": [', '"details": [' + "[" * 500 + "]" * 500 + ", ", "nested too deeply"),
        ('"version": 1', '"version": 2', "its version is 2"),
        ("H100 80GB HBM3", "A100", "it is for NVIDIA A100"),
        ('"unroll": 2', '"unroll": 3', "in entry 1, unroll is 3"),
        ('"unroll": 2', '"unroll": "2"', "in entry 1, unroll is '2'"),
        ('"unroll": 2,', "", "in entry 1, unroll is missing"),
        ('"form": "stream"', '"form": "river"', "form is 'river'"),
        ("[3, 8]", "[3]", "rows is"),
    ],
    ids=lambda text: text[:16],
)
def test_a_damaged_or_foreign_table_is_ignored_with_a_warning(folder, old, new, reason):
    assert old in FIXTURE
    (folder / "table.json").write_text(FIXTURE.replace(old, new))
    with pytest.warns(ow.TuningWarning, match=f"table.json: .*{reason}"):
        assert planned(declare(), T=8).origin == "the cost model"


def test_a_table_for_an_older_spec_is_ignored_with_a_warning(folder):
    (folder / "table.json").write_text(FIXTURE)
    with pytest.warns(ow.TuningWarning, match="the spec of scaled_product has changed"):
        assert planned(declare(factor=3), T=8).origin == "the cost model"


def test_a_config_that_cannot_run_is_not_used(folder):
    (folder / "table.json").write_text(FIXTURE.replace('"stages": 3, "split": 1', '"stages": 12, "split": 1'))
    with pytest.warns(ow.TuningWarning, match="does not fit"):
        assert planned(declare(), T=8192).origin.startswith("the cost model, since")


def test_storing_keeps_other_entries_and_a_damaged_file(folder):
    table = table_format.decode(FIXTURE.encode())
    path = tables.store(folder, replace(table, entries=table.entries[:2]))
    assert tables.store(folder, replace(table, entries=table.entries[1:])) == path
    assert path.read_text() == WRITTEN

    path.write_text(FIXTURE[:-9])
    with pytest.warns(ow.TuningWarning):
        tables.store(folder, table)
    assert sorted(file.read_text() for file in folder.iterdir()) == sorted([FIXTURE[:-9], WRITTEN])


def test_a_failed_write_leaves_the_old_table(folder, monkeypatch):
    def fail(_):
        raise OSError("no space left")

    table = table_format.decode(FIXTURE.encode())
    path = tables.store(folder, table)
    monkeypatch.setattr(files.os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        tables.store(folder, replace(table, entries=(replace(table.entries[0], note="new"),)))
    assert (list(folder.iterdir()), path.read_text()) == ([path], WRITTEN)


TUNED = {
    "add_lora": {},
    "linear_fp8": {"G": -1, "W_SCALE": "f32", "activations": "fp8"},
    "linear_int4": {"G": 128, "W_SCALE": "bf16"},
    "linear_int8": {"G": -1, "W_SCALE": "f32", "activations": "int8"},
    "linear_mxfp4": {},
    "lora_linear": {},
    "lora_linear_int4": {"G": 128, "W_SCALE": "bf16"},
}
OF_POOLS = {"b": "transposed", "ranks": "given", "scales": "given"}


def test_the_shipped_tables_are_for_todays_specs():
    found = [table_format.decode(path.read_bytes()) for path in SHIPPED]
    specs = [(name, fingerprint(BUILT_IN[name]._spec.sample_bodies[:2]), H100.device) for name in TUNED]
    assert [(table.op, table.spec, table.device) for table in found] == specs, "run `make tables` on an H100"


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name.split(".")[0])
def test_every_shipped_entry_is_found_and_fits(path):
    table, used = table_format.decode(path.read_bytes()), set()
    model = ROOT / "examples/llama-3-8b.json"
    is_whole = table.op in ("add_lora", "lora_linear")
    options = {"ranks": [16, 64]} if is_whole else {"tokens": [1, 8, 16, 32, 64]}
    cases = model_cases(model, ops=[table.op], settings=TUNED[table.op], **options)
    if table.op == "lora_linear":
        cases += model_cases(model, ops=[table.op], tokens=[1, 8, 32], fused=False, settings=OF_POOLS)
        cases += model_cases(model, ops=[table.op], ranks=[16, 256], settings=OF_POOLS)
    for case in cases:
        arguments = case.arguments("meta")
        variant = case.op._variants.get(bind(case.op._spec, arguments), H100, NO_OVERRIDES)
        entry = next((entry for _, entry, _ in variant._entries if entry.covers(case.sizes["T"])), None)
        if entry or is_whole:
            assert program_for(case.op, arguments, H100).origin.startswith("the tuning table"), case
            used.add(entry)
    assert len(used) == len(table.entries)
