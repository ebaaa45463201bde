"""Adapters trained together by opweave, beside PEFT with one at a time."""

import copy
import warnings

import peft
from torch.nn.functional import cross_entropy

from adapting import saved_adapter
from opweave.integrations.transformers import Adapters

# Layers of one shape, so that these share their kernels.
SQUARE = {
    "a": {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    "b": {
        "r": 7,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "o_proj"],
        "rank_pattern": {r"1\..*q_proj": 2},
    },
    "c": {"r": 16, "target_modules": ["v_proj"], "layers_to_transform": [1]},
}


def row_losses(model, ids):
    logits = model(ids, use_cache=False).logits.float()
    return cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none").mean(1)


def trainable_in_peft(model, folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(copy.deepcopy(model), str(folder), is_trainable=True)


def pefts_weights(model):
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def loaded(model, folder, configs=SQUARE, frozen=(), base=None):
    """`Adapters` with what PEFT made for `base`, which is the model unless that is quantized."""
    folders = {name: saved_adapter(base or model, folder / name, **config) for name, config in configs.items()}
    adapters = Adapters(model)
    for name, path in folders.items():
        adapters.load(name, path, trainable=name not in frozen)
    return adapters


def gradients(adapters, name):
    """Under PEFT's keys."""
    parameters = adapters.parameters(name)
    weights = [one.data for one in parameters]
    for one in parameters:
        one.data = one.grad
    found = adapters.state_dict(name)
    for one, own in zip(parameters, weights):
        one.data = own
    return found


def pefts_gradients(model, folder, ids):
    theirs = trainable_in_peft(model, folder).eval()
    row_losses(theirs, ids).sum().backward()
    return {
        name.replace(".default", ""): one.grad.cpu() for name, one in theirs.named_parameters() if one.requires_grad
    }


def assert_pefts_gradients(adapters, base, folder, names, ids, frozen=(), most_error=1e-4):
    for name in {*names} - {None, *frozen}:
        expected = pefts_gradients(base, folder / name, ids[[own == name for own in names]])
        got = gradients(adapters, name)
        assert got.keys() == expected.keys()
        for key, theirs in expected.items():
            assert (got[key] - theirs).norm() < most_error * theirs.norm(), key


def taken_gradients(adapters):
    found = [one.grad for one in adapters.parameters()]
    for one in adapters.parameters():
        one.grad = None
    return found
