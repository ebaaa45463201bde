"""Adapters with heads, norms and tokens of their own, beside PEFT with one at a time."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers

from adapting import VOCABULARY, assert_same_logits, built, edit_config, in_peft, prompts, saved_adapter, tiny
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters, quantize
from owning import Q, assert_each_row_is_pefts, check_mixed_and_alone, encoder, resized, served

SLOW = pytest.mark.slow
SAVED = {"save_embedding_layers": True}
OWN = {
    "head": {"modules_to_save": ["lm_head"]},
    "embedding": {"modules_to_save": ["embed_tokens"], **SAVED},
    "norms": {"modules_to_save": ["norm", "input_layernorm"]},
    "blocks": {"modules_to_save": ["mlp"]},
    "a layer in those": {"modules_to_save": ["up_proj"]},
    "tied": {"modules_to_save": ["lm_head", "embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": list(range(2, 50))},
    "other tokens at each end": {"trainable_token_indices": {"embed_tokens": list(range(40, 90)), "lm_head": [7, 3]}},
    "tokens under LoRA": {"trainable_token_indices": [*range(2, 50)], "target_modules": [*Q, "lm_head"]},
    "plain": {},
}


def classifier(labels, device):
    config = tiny(num_labels=labels).config
    return built(transformers.LlamaForSequenceClassification, config, device)


@pytest.mark.parametrize("is_tied", [True, False])
def test_heads_norms_and_tokens_in_one_batch(device, is_tied, tmp_path):
    model = tiny(device=device, tie_word_embeddings=is_tied)
    configs = {name: one for name, one in OWN.items() if is_tied or name != "tokens under LoRA"}
    adapters, theirs = served(model, tmp_path, {name: (model, config) for name, config in configs.items()})
    check_mixed_and_alone(model, adapters, theirs, ids := prompts(len(theirs), device))
    adapters.remove()
    assert all("forward" not in vars(module) for module in model.modules())
    assert torch.equal(model(ids).logits, theirs[None](ids).logits)


@pytest.mark.parametrize("tokens", [VOCABULARY, 100], ids=["as it was", "resized"])
@pytest.mark.parametrize("is_tied", [True, False])
def test_added_tokens(device, is_tied, tokens, tmp_path):
    base, ends = tiny(device=device, tie_word_embeddings=is_tied), [*Q, "embed_tokens", "lm_head"]
    made = {
        "untrained": (resized(base, 100), SAVED),
        "LoRA": (resized(base, 98), {"target_modules": ends, "use_dora": True}),
        "whole": (resized(base, 99), {"modules_to_save": ["embed_tokens", "lm_head"]}),
        "tokens": (resized(base, 98), {"trainable_token_indices": [97, 5], **SAVED}),
    }
    model, ids = resized(base, tokens), prompts(5, device)
    ids[1:, 2] = 97
    adapters, theirs = served(model, tmp_path, made)
    check_mixed_and_alone(model, adapters, theirs, ids, least_width=tokens)
    with adapters.use(["untrained", "LoRA"]):
        if tokens == VOCABULARY:
            with pytest.raises(ArgumentError, match=r"beam search .*resize_token_embeddings\(100\)"):
                model.generate(ids[1:3], num_beams=2, max_new_tokens=2)
            with pytest.raises(ArgumentError, match="cannot compute a loss from labels"):
                model(ids[1:3], labels=ids[1:3])
            return
        got = model.generate(ids[1:3], num_beams=2, max_new_tokens=3)
    for name, row, own in zip(("untrained", "LoRA"), ids[1:3], got):
        assert torch.equal(theirs[name].generate(row[None], num_beams=2, max_new_tokens=3)[0], own)


def test_only_the_rows_that_differ_are_kept(tmp_path):
    adapters = Adapters(model := tiny(), targets=Q)
    before = adapters.nbytes
    adapters.load("one", saved_adapter(resized(tiny(), 98), tmp_path, target_modules=Q, **SAVED))
    assert 0 < adapters.nbytes - before < model.lm_head.weight.nbytes / 4
    adapters.unload("one")
    assert adapters.nbytes == before


def test_heads_with_different_labels(device, tmp_path):
    model, ids = classifier(2, device), prompts(4, device)
    made = {str(labels): (copy.deepcopy(model), {"task_type": "SEQ_CLS"}) for labels in (1, 2, 5)}
    for labels, (base, _) in made.items():
        base.score = torch.nn.Linear(32, int(labels), bias=False, device=device)
    adapters, theirs = served(model, tmp_path, made)
    check_mixed_and_alone(model, adapters, theirs, ids)
    labels = torch.tensor([0, 1], device=device)
    with adapters.use("2"):
        assert_same_logits(model(ids[:2], labels=labels).loss, theirs["2"](ids[:2], labels=labels).loss)
    with adapters.use(["2", "1"]), pytest.raises(ArgumentError, match="score has 1 outputs in '1' and 2 in the model"):
        model(ids[:2], labels=labels)


@pytest.mark.parametrize(
    ("kind", "task", "task_type", "modules"),
    [
        ("bert", "SequenceClassification", "SEQ_CLS", ["pooler", "embeddings"]),
        ("roberta", "SequenceClassification", "SEQ_CLS", ["LayerNorm"]),
        ("bert", "TokenClassification", "TOKEN_CLS", ["word_embeddings"]),
        ("bert", "MaskedLM", None, ["cls"]),
    ],
)
def test_encoders(device, kind, task, task_type, modules, tmp_path):
    model = encoder(kind, task, device)
    made = {"a": (model, {"task_type": task_type}), "b": (model, {"task_type": task_type, "modules_to_save": modules})}
    check_mixed_and_alone(model, *served(model, tmp_path, made, ["query"]), prompts(3, device))


@SLOW
def test_a_quantized_head_gives_way_to_the_adapters(device, tmp_path):
    model, dense, ids = classifier(32, device), classifier(32, device), prompts(3, device)
    assert "score" in quantize(model, "int4", group_size=32)
    dense.load_state_dict(model.state_dict())
    folders = {name: saved_adapter(dense, tmp_path / name, task_type="SEQ_CLS", target_modules=Q) for name in "ab"}
    adapters, names = Adapters(model), ["a", None, "b"]
    for name, folder in folders.items():
        adapters.load(name, folder)
    with adapters.use(names), torch.no_grad():
        assert_each_row_is_pefts(
            model(ids).logits, {one: in_peft(dense, folders.get(one)) for one in names}, names, ids
        )


def test_a_module_that_fills_a_cache_needs_a_batch_to_itself(device, tmp_path):
    model, ids = tiny(device=device), prompts(2, device)
    adapters, theirs = served(model, tmp_path, {"a": (model, {"modules_to_save": ["layers.1"]})})
    with adapters.use("a"):
        assert torch.equal(model.generate(ids, max_new_tokens=3), theirs["a"].generate(ids, max_new_tokens=3))
    with adapters.use(["a", None]):
        assert_each_row_is_pefts(model(ids, use_cache=False).logits, theirs, ["a", None], ids)
        with pytest.raises(ArgumentError, match=r"its own model\.layers\.1, which writes to a cache"):
            model(ids, use_cache=True)


def test_a_module_that_is_read_and_not_called_is_refused(device, tmp_path):
    model = tiny(device=device)
    adapters, _ = served(model, tmp_path, {"a": (model, {"modules_to_save": ["mlp"]})})
    layer = model.model.layers[0]
    layer.forward = lambda x, **_: x * layer.mlp.up_proj.weight[0]
    with adapters.use("a"), pytest.raises(ArgumentError, match=r"skipped on model\.layers\.0\.mlp"):
        model(prompts(1, device))


def with_added_tokens(device, folder):
    model = tiny(device=device, num_hidden_layers=1, tie_word_embeddings=True)
    made = {
        "a": (model, {"modules_to_save": ["lm_head", "norm"]}),
        "b": (resized(model, 98), {"trainable_token_indices": [97, 5], **SAVED}),
        "c": (model, {"modules_to_save": ["lm_head", "norm"]}),
    }
    return model, *served(model, folder, made)


@SLOW
def test_under_torch_compile(device, tmp_path):
    model, adapters, theirs = with_added_tokens(device, tmp_path)
    compiled, ids = torch.compile(model, fullgraph=True, backend="aot_eager"), prompts(2, device)
    for names, stance in ((["a", None], "default"), (["b", "c"], "fail_on_recompile")):
        with adapters.use(names), torch.compiler.set_stance(stance), torch.no_grad():
            assert_each_row_is_pefts(compiled(ids, use_cache=False).logits, theirs, names, ids, 98)
        adapters.load("a", tmp_path / "a")
        ids[0, 1] = 97


def test_after_a_capture_an_adapter_takes_the_place_of_one_like_it(device, tmp_path):
    model, adapters, theirs = with_added_tokens(device, tmp_path)
    adapters.unload("c")
    ids, mask = prompts(3, device), torch.ones(1, 1, 5, 5, dtype=torch.bool, device=device).tril()
    run = torch.no_grad()(lambda: model(ids, use_cache=False, attention_mask=mask).logits)
    with adapters.use(["a", None, "a"]):
        run()
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                logits = run()
        else:
            adapters._pool.is_captured = True

    def check(names, folders):
        with adapters.use(names):
            got = graph.replay() or logits if device == "cuda" else run()
        assert_each_row_is_pefts(got, theirs, folders, ids, 98)

    check(["b", "a", None], ["b", "a", None])
    with pytest.raises(ArgumentError, match=r"weights of its own for model\.norm, and a captured graph"):
        adapters.load("c", tmp_path / "c")
    adapters.load("a", tmp_path / "c")
    check(["a", None, "b"], ["c", None, "b"])
    adapters.unload("a")
    adapters.load("later", tmp_path / "a")
    check([None, "b", "later"], [None, "b", "a"])


def test_loading_from_memory(device, tmp_path):
    model, ids = tiny(device=device), prompts(1, device)
    live = in_peft(model, saved_adapter(model, tmp_path, target_modules=Q, modules_to_save=["norm"]))
    adapters, expected = Adapters(model), live(ids).logits
    adapters.load("object", peft.get_peft_model_state_dict(live), config=live.peft_config["default"])
    fields = {"r": 4, "lora_alpha": 8, "target_modules": {"q_proj"}, "modules_to_save": ("norm",)}
    adapters.load("whole", live.state_dict(), config=fields, trainable=True)
    adapters.load("ours", adapters.state_dict("whole"), config=adapters.config("whole"))
    for parameter in live.parameters():
        parameter.data.zero_()
    for name in adapters.names:
        with adapters.use(name), torch.no_grad():
            assert_same_logits(model(ids).logits, expected)
    tensors = adapters.state_dict("whole")
    for source, options, message in (
        (tensors, {}, "tensors need config="),
        (tmp_path, {"config": fields}, "config goes with tensors"),
        (tensors, {"config": fields, "revision": "main"}, "revision goes with a folder"),
        (tensors, {"config": fields | {"r": 2}}, "gives it rank 2"),
        (tensors, {"config": fields | {"r": object()}}, "what a JSON file can hold"),
        (tensors | {"x": torch.empty(1, device="meta")}, {"config": fields}, "'x' is a .* on meta"),
    ):
        with pytest.raises(ArgumentError, match=message):
            adapters.load("ours", source, **options)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("tensors", "fields", "message"),
    [
        ({NORM: torch.ones(31)}, {}, r"has shape \[31\], expected \[32\]"),
        ({NORM: torch.full([32], torch.nan)}, {}, "model.norm hold NaN"),
        ({"model.norm.bias": torch.ones(32)}, {}, "has an unexpected model.norm.bias"),
        ({}, {"modules_to_save": None}, "differs from the model's, and modules_to_save leaves"),
        ({}, {"trainable_token_indices": None}, "trainable_token_indices leaves out model.embed_tokens"),
        ({}, {"trainable_token_indices": [1]}, r"has shape \[2, 32\], expected \[1, 32\]"),
        ({}, {"trainable_token_indices": [1, 99]}, "holds 99, .* call model.resize_token_embeddings"),
        ({}, {"trainable_token_indices": {"wte": [1, 2]}}, "holds 'wte'"),
        ({"lm_head.weight": torch.ones(99, 32)}, {"modules_to_save": ["norm", "lm_head"]}, "no embedding for the"),
    ],
    ids=str,
)  # fmt: skip
def test_a_refusal_changes_nothing(tensors, fields, message, tmp_path):
    model, path = tiny(), tmp_path / "adapter_model.safetensors"
    saved_adapter(model, tmp_path, target_modules=Q, modules_to_save=["norm"], trainable_token_indices=[1, 2])
    changed = {f"base_model.model.{key}": one for key, one in tensors.items()}
    safetensors.torch.save_file(safetensors.torch.load_file(path) | changed, path)
    adapters = Adapters(model)
    before = adapters.nbytes
    with pytest.raises(ArgumentError, match=message):
        adapters.load("one", edit_config(tmp_path, **fields))
    assert (adapters.names, adapters.nbytes) == ((), before) and "forward" not in vars(model.model.norm)
