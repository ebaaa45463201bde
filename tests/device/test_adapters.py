"""A batch of several adapters, beside PEFT with one at a time."""

import subprocess
import sys

import accelerate.hooks
import pytest
import torch
import transformers

from adapting import assert_same_logits, expected_logits, in_peft, prompts, saved_adapter, tiny
from helpers import ROOT, assert_exact, indices, integers
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters, quantize
from opweave.ops.lora import add_lora_embedding

SLOW = pytest.mark.slow


def fields(kind):
    first, second, embedding = ("c_attn", "c_fc", "wte") if kind == "gpt2" else ("q_proj", "up_proj", "embed_tokens")
    ends = [embedding, "lm_head", first]
    return {
        "plain": {},
        "rslora": {"r": 16, "lora_alpha": 16, "use_rslora": True},
        "patterns": {"rank_pattern": {rf"1\..*{first}": 2, first: 7}, "alpha_pattern": {second: 1.5}},
        "dora": {"use_dora": True},
        "bias": {"lora_bias": True, "target_modules": [second, "lm_head"]},
        "ends": {"target_modules": ends},
        "dora on the ends": {"target_modules": ends, "use_dora": True, "use_rslora": True},
        "one layer": {"target_modules": [first, second], "layers_to_transform": 0, "exclude_modules": [second]},
        "a regular expression": {"target_modules": rf".*1\..*{second}"},
        "a pickle": {"safe_serialization": False},
    }


def check_mixed_batch(model, folder, configs, **options):
    folders = {name: saved_adapter(model, folder / name, **config) for name, config in configs.items()}
    names = [None, *folders]
    ids = prompts(len(names), model.device)
    expected, base = expected_logits(model, map(folders.get, names), ids), model(ids).logits
    assert (expected - base)[1:].abs().amax((1, 2)).min() > 0.05
    with Adapters(model, **options) as adapters:
        for name, path in folders.items():
            adapters.load(name, path)
        with adapters.use(names), torch.no_grad():
            model(ids.flip(0))  # the next call repeats this one
            assert_same_logits(model(ids).logits, expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_every_field_in_one_batch(device, kind, tmp_path):
    check_mixed_batch(tiny(kind, device), tmp_path, fields(kind))


@SLOW
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gemma3_text", {"target_modules": ["embed_tokens"], "use_dora": True}),  # it scales its embeddings
        ("opt", {"target_modules": ["fc1"]}),  # it flattens the rows
        ("falcon", {}),  # its linear layers have a forward of their own
    ],
)
def test_other_kinds_of_layer(device, kind, config, tmp_path):
    check_mixed_batch(tiny(kind, device), tmp_path, {"one": config, "other": config | {"r": 32}})


def test_a_layer_that_accelerate_has_hooked(device, tmp_path):
    class Doubling(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model, ids = tiny(device=device), prompts(1, device)
    folder = saved_adapter(model, tmp_path, target_modules=["lm_head"])
    expected = 2 * expected_logits(model, [folder], ids)
    accelerate.hooks.add_hook_to_module(model.lm_head, Doubling())
    with Adapters(model, targets=["lm_head"]) as adapters:
        adapters.load("head", folder)
        with adapters.use("head"):
            assert_same_logits(model(ids).logits, expected)


@pytest.mark.parametrize(
    "options", [{"num_beams": 3, "num_return_sequences": 2}, pytest.param({}, marks=SLOW)], ids=["beams", "greedy"]
)
def test_generate(device, options, tmp_path):
    model, ids = tiny(device=device), prompts(3, device)
    folders, options = {name: saved_adapter(model, tmp_path / name) for name in "ab"}, options | {"max_new_tokens": 6}
    names = ["b", None, "a"]
    expected = [in_peft(model, folders.get(name)).generate(row[None], **options) for name, row in zip(names, ids)]
    adapters = Adapters(model)
    for name, folder in folders.items():
        adapters.load(name, folder)
    with adapters.use(names):
        assert torch.equal(model.generate(input_ids=ids, **options), torch.cat(expected))
        with pytest.raises(ArgumentError, match=r"3 names, and generate\(\) got 6 rows"):
            model.generate(ids.repeat(2, 1), **options)
        with pytest.raises(
            ArgumentError, match=r"3 names, and .*q_proj got an input that starts with the axes \[6, 5\]"
        ):
            model(ids.repeat(2, 1))


@SLOW
def test_an_encoder_and_a_decoder(device, tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=96, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    model, ids = transformers.T5ForConditionalGeneration(config).eval().to(device), prompts(2, device)
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "num_beams": 2,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    folder = saved_adapter(model, tmp_path)
    rows = [in_peft(model, own).generate(input_ids=row[None], **options) for own, row in zip((folder, None), ids)]
    adapters = Adapters(model)
    adapters.load("one", folder)
    with adapters.use(["one", None]):
        got = model.generate(input_ids=ids, **options)
    assert_same_logits(got.sequences_scores, torch.cat([row.sequences_scores for row in rows]))


@SLOW
def test_under_torch_compile(device, tmp_path):
    model, ids = tiny(device=device, num_hidden_layers=1), prompts(2, device)
    folders = {name: saved_adapter(model, tmp_path / name, **fields("llama")["ends"]) for name in "ab"}
    batches = [["a", None], ["b", "a"]]
    expected = [expected_logits(model, map(folders.get, names), ids) for names in batches]
    adapters, compiled = Adapters(model), torch.compile(model, fullgraph=True, backend="aot_eager")
    for name, folder in folders.items():
        adapters.load(name, folder)
    for names, logits, stance in zip(batches, expected, ("default", "fail_on_recompile")):
        with adapters.use(names), torch.compiler.set_stance(stance):
            assert_same_logits(compiled(ids, use_cache=False).logits, logits)


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "int4"), pytest.param("gpt2", "int8", marks=SLOW)])
def test_a_quantized_base(device, kind, scheme, tmp_path):
    model, dense, ids = tiny(kind, device), tiny(kind, device), prompts(3, device)
    folders = [saved_adapter(model, tmp_path / "a"), None, saved_adapter(model, tmp_path / "b", use_dora=True)]
    names = quantize(model, scheme, group_size=32)
    assert len(names) == {"llama": 14, "gpt2": 8}[kind]
    assert sum(map(torch.numel, model.parameters())) < 0.4 * sum(map(torch.numel, dense.parameters()))
    unrounded = dense(ids).logits
    dense.load_state_dict(model.state_dict())
    assert 0 < (dense(ids).logits - unrounded).norm() < 0.6 * unrounded.norm()
    adapters = Adapters(model)
    adapters.load("a", folders[0])
    adapters.load("b", folders[2])
    with adapters.use(["a", None, "b"]), torch.no_grad():
        model(ids)  # the next call repeats this one
        assert_same_logits(model(ids).logits, expected_logits(dense, folders, ids))


@SLOW
def test_a_quantized_model_runs_without_adapters_and_moves(device):
    model, dense, ids = tiny(device=device), tiny(), prompts(2)
    assert not any("down_proj" in name for name in quantize(model, "fp8", skip=["down_proj"]))
    dense.load_state_dict(model.state_dict())
    got = model.cpu().to(device, torch.half)(ids.to(device)).logits.cpu()
    assert got.dtype == torch.half
    assert (got - dense(ids).logits).norm() < 0.02 * got.float().norm()


@pytest.mark.parametrize("has_column_scales", [True, pytest.param(False, marks=SLOW)])
def test_the_embedding_op(device, has_column_scales):
    y, a, b = (integers(*shape, device=device) for shape in ((40, 24), (3, 8, 50), (3, 24, 8)))
    tokens, slots = torch.randint(50, (40,), device=device), torch.randint(-1, 3, (40,), device=device)
    ranks, scales, columns = [8, 0, 3], [1.0, 4.0, -0.5], 2.0 ** torch.randint(-1, 2, (3, 24), device=device)
    a[1] = a[2, 3:] = b[2, :, 3:] = torch.nan
    expected = y.double()
    for row, token, slot in zip(expected, tokens.tolist(), slots.tolist()):
        if slot >= 0 and (rank := ranks[slot]):
            row += scales[slot] * b[slot, :, :rank].double() @ a[slot, :rank, token].double()
            row *= columns[slot] if has_column_scales else 1
    extras = indices(ranks, device), torch.tensor(scales, device=device), columns if has_column_scales else None
    add_lora_embedding(y, tokens, a, b, slots, *extras)
    assert_exact(y, expected)


@SLOW
def test_the_example_gives_pefts_tokens_on_a_real_model(cpu, tmp_path):
    command = sys.executable, ROOT / "examples/many_adapters.py", tmp_path
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(
        text in printed for text in ("pirate: Arr!", "base: The capital of Italy is Rome", "tokens equal PEFT's")
    )
    losses = torch.tensor([[*map(float, line.split()[1:])] for line in printed.splitlines()[1:9]])
    assert losses.shape == (8, 3) and (losses[-1] < losses[0] / 2).all()
