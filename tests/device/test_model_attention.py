"""`attn_implementation="opweave"`, beside transformers' own eager attention."""

import pytest
import torch
import transformers
from packaging.version import Version

from generating import assert_generates_alike, in_continuous_batches, one_by_one, padded
from opweave import ArgumentError
from opweave.integrations.transformers import attention as integration

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.4, "eos_token_id": None,
    "pad_token_id": 0, "bos_token_id": 1,
}  # fmt: skip
KINDS = {
    "llama": {},
    "gemma2": {
        "sliding_window": 4, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9, "tie_word_embeddings": False,
    },
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
}  # fmt: skip
PROMPTS = [[5, 9, 2, 33, 7, 41, 8, 20, 11], [17, 3], [60, 4, 4, 12, 30]]
EACH_KIND = pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(one, marks=pytest.mark.slow) for one in list(KINDS)[1:])]
)


def models(kind, device, **changes):
    """transformers' own, and ours."""
    for implementation in ("eager", "opweave"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | changes)
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, experts_implementation="eager"
        )
        yield model.requires_grad_(False).to(device).eval()


@EACH_KIND
def test_generate(device, kind):
    theirs, ours = models(kind, device)
    for inputs in (padded(PROMPTS[:1], device), padded(PROMPTS, device)):
        assert_generates_alike(theirs, ours, inputs)
        assert_generates_alike(theirs, ours, inputs, cache_implementation="static", disable_compile=True)


@EACH_KIND
def test_generate_batch(device, kind, monkeypatch):
    (theirs, ours), calls, run = models(kind, device), [], integration.packed_attention
    monkeypatch.setattr(integration, "packed_attention", lambda *given, **more: calls.append(1) or run(*given, **more))
    assert in_continuous_batches(ours, PROMPTS) == one_by_one(theirs, PROMPTS)
    assert calls and ours.config._attn_implementation == "opweave"


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.22"), reason="it hands over no pages")
def test_generate_batch_decodes_in_the_pages(device, monkeypatch):
    (theirs, ours), pages, run = models("llama", device), [], integration.paged_attention

    def counted(query, keys, values, table, *given, **more):
        pages.append(table.shape[1])
        return run(query, keys, values, table, *given, **more)

    monkeypatch.setattr(integration, "paged_attention", counted)
    graphs = {"use_cuda_graph": device == "cuda"}
    assert in_continuous_batches(ours, PROMPTS, page_size=4, **graphs) == one_by_one(theirs, PROMPTS)
    assert min(pages) > 2


def test_continuous_batching_in_graphs(cuda):
    theirs, ours = models("gpt_oss", cuda)
    ours.set_experts_implementation("opweave")
    assert in_continuous_batches(ours, PROMPTS, use_cuda_graph=True) == one_by_one(theirs, PROMPTS)


def test_padding_on_the_right_leaves_holes(device):
    assert_generates_alike(*models("llama", device), padded(PROMPTS, device, "right"))


@pytest.mark.slow
def test_any_mask_is_applied(device):
    ids = torch.tensor(PROMPTS[:1], device=device)
    bias = torch.randn(1, 4, 9, 9, device=device).masked_fill(torch.rand(9, 9, device=device) < 0.3, -1e30)
    theirs, ours = (model(ids, attention_mask=bias).logits for model in models("llama", device))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_static_cache_compiles_whole(device):
    theirs, ours = models("llama", device)
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    assert_generates_alike(theirs, ours, padded(PROMPTS, device), cache_implementation="static", disable_compile=True)


def test_what_we_lack_is_refused():
    _, ours = models("llama", "cpu", attention_dropout=0.1)
    with pytest.raises(ArgumentError, match=r"LlamaAttention asks for a dropout of 0\.1"):
        ours.train()(torch.tensor(PROMPTS[:1]))
    with pytest.raises(ArgumentError, match="chooses its keys by indices"):
        ours.eval()(torch.tensor(PROMPTS[:1]), indices=torch.zeros(1, 9, 2))
