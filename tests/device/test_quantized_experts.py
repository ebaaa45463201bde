"""`quantize` on models with experts, and adapters on top."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers as tf

from adapting import assert_same_logits, in_peft, prompts, saved_adapter
from mixtures import ON_STACKS, mixture, pairs_adapter
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters, quantize
from opweave.quant import QuantWarning, QuantWeight

SLOW = pytest.mark.slow
EXPERTS = "model.layers.0.mlp.experts"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SIZES = {"intermediate_size": 64, "moe_intermediate_size": 64}
pytestmark = pytest.mark.filterwarnings("error::opweave.quant.QuantWarning")


def experts_alone(model, scheme, skip=(), **options):
    router = "router" if model.config.model_type == "gpt_oss" else "gate"
    return quantize(model, scheme, skip=[*ATTENTION, router, *skip], **options)


@SLOW
@pytest.mark.parametrize(
    ("kind", "scheme", "options"), [("qwen3_moe", "int4", {"group_size": 32}), ("gpt_oss", "mxfp4", {})], ids=str
)
@torch.no_grad()
def test_adapters_on_quantized_experts(device, kind, scheme, options, tmp_path):
    model, dense, ids = mixture(kind, device, **SIZES), mixture(kind, device, **SIZES), prompts(3, device)
    assert experts_alone(model, scheme, **options) == [EXPERTS]
    unrounded = dense(ids).logits
    dense.load_state_dict(model.state_dict())
    assert 0 < (dense(ids).logits - unrounded).norm() < 0.6 * unrounded.norm()
    assert_same_logits(model(ids).logits, dense(ids).logits)
    references = in_peft(dense, saved_adapter(dense, tmp_path / "a", **ON_STACKS)), dense
    references += (pairs_adapter(dense, tmp_path / "b"),)
    adapters = Adapters(model, targets=["experts"], rank=8)
    for name in "ab":
        adapters.load(name, tmp_path / name)
    with adapters.use(["a", None, "b"]):
        expected = torch.stack([one(ids).logits[row] for row, one in enumerate(references)])
        assert_same_logits(model(ids).logits, expected)
        if kind == "qwen3_moe":
            compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
            assert_same_logits(compiled(ids, use_cache=False).logits, expected)


def test_the_dense_stacks_are_freed_and_skip_keeps_one(device):
    model = mixture("gpt_oss", device, **SIZES)
    first, down = (weakref.ref(model.get_parameter(f"{EXPERTS}.{name}")) for name in ("gate_up_proj", "down_proj"))
    experts_alone(model, "int8", skip=["down_proj"])
    gc.collect()
    assert first() is None and model.get_parameter(f"{EXPERTS}.down_proj") is down()
    experts_alone(model, "fp8")
    gc.collect()
    experts = model.get_submodule(EXPERTS)
    assert (experts.gate_up_proj.scheme, experts.down_proj.scheme, down()) == ("int8", "fp8", None)
    assert sorted(experts._parameters) == ["down_proj_bias", "gate_up_proj_bias"]


@SLOW
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_their_state_is_the_dense_models(device, kind, tmp_path):
    model, other = mixture(kind, device, **SIZES), mixture(kind, device, initializer_range=0.1, **SIZES)
    dense = model.get_parameter(key := f"{EXPERTS}.gate_up_proj").data
    rounded = QuantWeight.quantize(dense.mT if kind == "gpt_oss" else dense, "int8").dequantize()
    for one in (model, other):
        experts_alone(one, "int8")
    state = model.state_dict()
    assert torch.equal(state[key], rounded.mT if kind == "gpt_oss" else rounded)
    other.load_state_dict(state)
    model.save_pretrained(tmp_path)
    saved = tf.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    for one in (other, saved, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(dict(one.state_dict()), dict(state))
    with pytest.raises(RuntimeError, match="gate_up_proj is not a tensor of shape"):
        model.load_state_dict(state | {key: state[key][1:]})
    assert model.bfloat16().state_dict()[key].dtype == torch.bfloat16


def test_experts_that_cannot_be_rounded(device):
    with pytest.warns(QuantWarning, match=r"experts\.gate_up_proj, .*experts\.down_proj$"):
        assert len(quantize(mixture(device=device, hidden_act="mish"), "int8", skip=["gate"])) == len(ATTENTION)
    model = mixture(device=device)
    model.get_parameter(f"{EXPERTS}.down_proj")[2, 0, 0] = torch.nan
    before = repr(model)
    with pytest.raises(ArgumentError, match=f"{EXPERTS}: .*NaN"):
        quantize(model, "int8")
    assert repr(model) == before
