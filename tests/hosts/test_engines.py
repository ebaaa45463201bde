"""The benchmark of whole engines, on tiny models."""

import json
import shutil

from bare import HOST, ON_GPU

import pytest
import torch
from safetensors.torch import load_file, save_file

from engines import checks, reference
from engines.__main__ import main
from engines.cases import CASES
from engines.checkpoint import Checkpoint
from engines.process import NO_TABLES, EngineError, EngineProcess
from engines.tables import markdown

pytestmark = pytest.mark.skipif(ON_GPU, reason="these engines run on the CPU, and this environment is for a GPU")
# The engines that a host can be on a CPU, and how far from the reference they may be. FP8 rounds the activations.
RUNS = {
    "vllm": [
        ("llama", ["base", "default", "opweave"], 1e-4),
        ("qwen", ["opweave"], 1e-4),
        ("experts", ["opweave"], 1e-4),
        ("fp8", ["opweave"], 0.1),
    ],
    "sglang": [("llama", ["base", "opweave"], 1e-4), ("experts", ["opweave"], 1e-4)],
}[HOST]


def run(folder, case, *engines, more=()):
    status = main(["--tiny", "--rounds", "1", "--results", str(folder), "--cases", case, "--engines", *engines, *more])
    (record,) = folder.glob("*/run.json")
    return status, json.loads(record.read_text())["engines"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("case", "names", "tolerance"), RUNS, ids=[case for case, *_ in RUNS])
def test_whole_engines_give_the_references_logprobs(tmp_path, capsys, case, names, tolerance):
    status, engines = run(tmp_path, case, *names)
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert list(engines) == names
    for engine in engines.values():
        assert engine["distances"]["worst batch"] < tolerance
        assert engine["distances"]["wrong adapter"] > 0.3
        assert list(engine["rates"]) == ["Decode, 1", "Decode, 4", "Prefill, 2 x 16"]
    assert engines["opweave"]["plug-in"] in printed
    main(["--report", "--results", str(tmp_path)])
    assert capsys.readouterr().out == printed


@pytest.mark.timeout(1800)
def test_an_engine_with_a_wrong_adapter_gets_no_figures(tmp_path, capsys, monkeypatch):
    def misled(name, case, checkpoint, *others):
        """Only one adapter's down projections differ."""
        own = Checkpoint(shutil.copytree(checkpoint.folder, tmp_path / "own"))
        kept, other = (load_file(own.adapter(number) / "adapter_model.safetensors") for number in (0, 1))
        kept |= {key: 2 * tensor for key, tensor in other.items() if "down_proj" in key}
        save_file(kept, own.adapter(0) / "adapter_model.safetensors")
        return EngineProcess(name, case, own, *others)

    monkeypatch.setattr("engines.run.EngineProcess", misled)
    status, engines = run(tmp_path / "results", "llama", "opweave")
    assert status == 1
    assert "from the reference" in engines["opweave"]["failure"]
    printed = capsys.readouterr().out
    assert "**no figures**" in printed and "Decode" not in printed


@pytest.mark.parametrize(
    ("more", "reason"),
    [(["--options", '{"base": {"no_such_option": 1}}'], "it stopped"), (["--seconds", "0"], "out of time")],
)
def test_an_engine_that_does_not_start_is_reported(tmp_path, more, reason):
    status, engines = run(tmp_path, "llama", "base", more=more)
    assert status == 1
    assert reason in engines["base"]["failure"]


@pytest.mark.skipif(HOST != "vllm", reason="PEFT is in vLLM's environment")
def test_the_reference_agrees_with_peft(tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    (checkpoint := Checkpoint(tmp_path)).write(CASES["qwen"].tiny())
    shards = [load_file(path) for path in checkpoint.model.glob("*.safetensors")]
    shutil.copytree(checkpoint.model, whole := tmp_path / "whole", ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({name: tensor for shard in shards for name, tensor in shard.items()}, whole / "model.safetensors")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(whole), checkpoint.adapter(2), "two").eval()
    tokens = torch.randint(512, (2, 9))
    logits = model(tokens, adapter_names=["two", "__base__"]).logits[:, :-1]
    expected = logits.log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]
    torch.testing.assert_close(reference.logprobs(checkpoint, tokens.tolist(), [2, None]), expected, atol=1e-4, rtol=0)


def log(linear, fused, experts="", tables=NO_TABLES):
    line = (
        f"opweave 1 runs the LoRA of {linear} linear layers: {fused} inside the base product, {linear - fused} after it"
    )
    return f"{tables}\n{line}{experts}\n"


@pytest.mark.parametrize(
    ("name", "case", "text", "reason"),
    [
        ("opweave", "llama", NO_TABLES, "took no layer"),
        ("base", "llama", log(128, 128), "should be off"),
        ("opweave", "llama", log(96, 96), "linear layers"),
        ("opweave", "llama", log(128, 0), "linear layers"),
        ("opweave", "fp8", log(128, 128), "linear layers"),
        ("opweave", "experts", log(36, 24, ". It runs 11 of 12 expert layers"), "left expert layers"),
        ("opweave", "llama", log(128, 128, tables=""), "tuning tables"),
    ],
)
def test_a_plug_in_that_did_something_else_is_refused(name, case, text, reason):
    with pytest.raises(EngineError, match=reason):
        checks.start_line(name, CASES[case], text)


def test_the_tables_have_the_ratios_of_medians():
    def engine(rates, distance):
        distances = {"prompt": distance, "decode": 2 * distance, "wrong adapter": 0.5}
        return {"rates": {"Decode, 8": rates}, "distances": distances, "mode": "eager", "plug-in": None}

    engines = {"base": engine([1000], 0.01), "theirs": engine([640], 0.02), "opweave": engine([864, 960, 970], 0.021)}
    text = markdown([dict(host="host", device="GPU", torch="2", model="M", options={}, engines=engines)])
    assert "| M | theirs | Decode, 8 | 1000 | 640 | 960 | 0.960 | 1.500 | 11% |" in text
    assert "| M | theirs | Decode | 0.0200 | 0.0400 | 0.0420 | 1.050 | 0.5000 |" in text
