"""Adapters with weights of their own, each beside the model that PEFT makes of it alone."""

import copy

import torch
import transformers
from torch.nn.functional import pad

from adapting import VOCABULARY, assert_same_logits, built, in_peft, saved_adapter
from opweave.integrations.transformers import Adapters

Q = ["q_proj"]
ENCODER = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 1,
    "num_attention_heads": 2, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.2,
}  # fmt: skip


def encoder(kind, task, device="cpu", **changes):
    config = transformers.AutoConfig.for_model(kind, **ENCODER | changes)
    return built(getattr(transformers, f"AutoModelFor{task}").from_config, config, device)


def resized(model, tokens):
    model = copy.deepcopy(model)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    return model.requires_grad_(False)


def served(model, folder, made, targets=Q):
    """`made` has the model that each adapter is made on, and its config. Returns `Adapters`, and PEFT's models."""
    theirs = {None: copy.deepcopy(model)}
    for name, (base, config) in made.items():
        theirs[name] = in_peft(base, saved_adapter(base, folder / name, **{"target_modules": targets} | config))
    adapters = Adapters(model, targets=targets)
    for name in made:
        adapters.load(name, folder / name)
    return adapters, theirs


@torch.no_grad()
def assert_each_row_is_pefts(logits, theirs, names, ids, width=None):
    rows = [theirs[name](row[None]).logits for name, row in zip(names, ids, strict=True)]
    width = width or max(row.shape[-1] for row in rows)
    assert_same_logits(logits, torch.cat([pad(row, (0, width - row.shape[-1]), value=-torch.inf) for row in rows]))


@torch.no_grad()
def check_mixed_and_alone(model, adapters, theirs, ids, least_width=0):
    names = list(theirs)
    widths = {name: max(least_width, one(ids[:1, :1] * 0).logits.shape[-1]) for name, one in theirs.items()}
    with adapters.use(names):
        assert_each_row_is_pefts(model(ids).logits, theirs, names, ids, max(widths.values()))
    for name, row in zip(names, ids):
        with adapters.use([name]):
            assert_each_row_is_pefts(model(row[None]).logits, theirs, [name], [row], widths[name])
