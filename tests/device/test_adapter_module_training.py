"""Training the heads, norms and tokens that adapters have of their own."""

import copy

import pytest
import torch

from adapting import assert_same_logits, in_peft, prompts, saved_adapter, tiny
from opweave.integrations.transformers import Adapters, quantize
from owning import Q, encoder, resized
from training import row_losses, trainable_in_peft

ENDS = [*Q, "embed_tokens", "lm_head"]


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_step_is_pefts(device, is_checkpointed, tmp_path):
    model, ids = tiny(device=device, tie_word_embeddings=True), prompts(5, device)
    made = {
        "copies": (model, {"modules_to_save": ["lm_head", "input_layernorm"]}),
        "tied": (model, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        "tokens": (model, {"trainable_token_indices": list(range(50))}),
        "added": (resized(model, 98), {"target_modules": ENDS}),
        "idle": (model, {"modules_to_save": ["norm"]}),
    }
    names, theirs = ["copies", "tied", None, "tokens", "added"], {}
    ids[4, 2] = 97
    for name, (base, config) in made.items():
        theirs[name] = trainable_in_peft(base, saved_adapter(base, tmp_path / name, **{"target_modules": Q} | config))
    adapters = Adapters(model, targets=Q)
    for name in made:
        adapters.load(name, tmp_path / name, trainable=True)
    if is_checkpointed:
        model.train().gradient_checkpointing_enable()
    with adapters.use(names):
        loss = row_losses(model, ids).sum()
    loss.backward()
    assert all(one.grad is None for one in adapters.parameters("idle"))
    torch.optim.SGD(adapters.parameters(), 0.05).step()
    with adapters.use(names), torch.no_grad():
        after = model.eval()(ids).logits
    for name, row, got in ((name, row[None], got[None]) for name, row, got in zip(names, ids, after) if name):
        before = theirs[name](row).logits
        row_losses(theirs[name], row).sum().backward()
        torch.optim.SGD(theirs[name].parameters(), 0.05).step()
        expected = theirs[name](row).logits
        assert (expected - before).abs().max() > 0.05
        assert_same_logits(got[..., : expected.shape[-1]], expected)
        adapters.save(name, tmp_path / "saved")
        assert_same_logits(in_peft(made[name][0], tmp_path / "saved")(row).logits, expected)


def trained_and_saved(model, folder, ids, labels, **fields):
    """The logits after two steps."""
    saving, before = {"save_embedding_layers": fields.pop("save_embedding_layers", False)}, model(ids).logits
    with Adapters(model, targets=fields["target_modules"]) as adapters:
        adapters.create("new", **fields)
        optimizer = torch.optim.AdamW(adapters.parameters(), 0.02)
        with adapters.use("new"):
            assert_same_logits(model(ids).logits, before)
            for _ in range(2):
                model(ids, labels=labels).loss.backward()
                assert all(one.grad is not None for one in adapters.parameters())
                optimizer.step()
            with torch.no_grad():
                after = model(ids).logits
        adapters.save("new", folder, **saving)
    assert torch.equal(model(ids).logits, before) and (after - before).abs().max() > 0.05
    return after


@pytest.mark.parametrize(
    "fields",
    [
        {"modules_to_save": ["embed_tokens", "norm"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "save_embedding_layers": True},
        {"trainable_token_indices": [96, 97], "save_embedding_layers": True},
    ],
    ids=str,
)
def test_peft_loads_a_new_adapter_for_added_tokens(device, fields, tmp_path):
    base, ids = tiny(device=device, tie_word_embeddings=True), prompts(5, device)
    ids[:, 2] = 97
    after = trained_and_saved(resized(base, 98), tmp_path, ids, ids, target_modules=Q, **fields)
    assert_same_logits(in_peft(resized(base, 98), tmp_path)(ids).logits, after)  # whose new rows are others
    with Adapters(base, targets=Q) as adapters:
        adapters.load("new", tmp_path)
        with adapters.use("new"), torch.no_grad():
            assert_same_logits(base(ids).logits, after)


@pytest.mark.slow
def test_tied_layers_share_their_lora(device, tmp_path):
    model, ids = tiny(device=device, tie_word_embeddings=True), prompts(5, device)
    adapters = Adapters(trained := copy.deepcopy(model))
    adapters.create("new", target_modules=["embed_tokens"], ensure_weight_tying=True, init_lora_weights=False)
    assert len(adapters.parameters()) == 2
    with adapters.use("new"):
        trained(ids, labels=ids).loss.backward()
        torch.optim.SGD(adapters.parameters(), 0.1).step()
        after = trained(ids).logits
    adapters.save("new", tmp_path)
    assert_same_logits(in_peft(model, tmp_path)(ids).logits, after)
    adapters.load("pefts", saved_adapter(model, tmp_path, target_modules=["lm_head"], ensure_weight_tying=True))
    with adapters.use("pefts"):
        assert_same_logits(trained(ids).logits, in_peft(model, tmp_path)(ids).logits)


@pytest.mark.parametrize("is_quantized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_peft_loads_a_new_classifier(device, is_quantized, tmp_path):
    model, dense = (encoder("bert", "SequenceClassification", device, num_labels=32) for _ in range(2))
    if is_quantized:
        quantize(model, "int4", group_size=32, skip=["intermediate.dense", "output.dense"])
        dense.load_state_dict(model.state_dict())
    ids, fields = prompts(5, device), {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]}
    after = trained_and_saved(model, tmp_path, ids, ids[:, 0] % 32, target_modules=["query"], **fields)
    assert_same_logits(in_peft(dense, tmp_path)(ids).logits, after)


def test_only_a_trainable_adapter_has_dropout_on_its_own_head(device, tmp_path):
    model, ids = tiny(device=device), prompts(5, device)
    saved_adapter(resized(model, 98), tmp_path, target_modules=ENDS[1:], lora_dropout=0.5)
    adapters = Adapters(model.train(), targets=Q)
    for is_trainable in (False, True):
        adapters.load("one", tmp_path, trainable=is_trainable)
        with adapters.use("one"):
            assert torch.equal(model(ids).logits, model(ids).logits) != is_trainable
