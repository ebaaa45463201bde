"""Mixed batches on models with experts, beside PEFT's results for one adapter at a time."""

import copy
from contextlib import nullcontext

import pytest
import torch

from adapting import assert_same_logits, in_peft, prompts, saved_adapter
from mixtures import KINDS, ON_STACKS, STACKS, mixture, old_stacks_adapter, pairs_adapter
from opweave import ArgumentError
from opweave.bench import adapters as bench
from opweave.integrations.transformers import Adapters
from opweave.testing import MismatchError

SLOW = pytest.mark.slow
WITH_ROUTER = {"target_modules": [], "target_parameters": [*STACKS, "gate.weight", "router.weight"]}
PAIRS = {"target_modules": r".*\.experts\.\d+\.\w+"}  # without DeepSeek's shared expert
RESERVED = {"targets": ["experts", "gate"], "rank": 8}


def in_turn(references, names, ids, **inputs):
    """Each row from the model that has its adapter alone."""
    rows = [references[name](ids, **inputs).logits[row] for row, name in enumerate(names)]
    for name, own, base in zip(names, rows, references[None](ids, **inputs).logits):
        assert name is None or (own - base).abs().max() > 1e-2, "the adapter changes too little"
    return torch.stack(rows)


def serving(model, folder, configs, **options):
    """`Adapters` with PEFT's adapters for those configs and one of pairs, and a reference for each name."""
    references = {name: in_peft(model, saved_adapter(model, folder / name, **one)) for name, one in configs.items()}
    references |= {"pairs": pairs_adapter(model, folder / "pairs", **PAIRS), None: copy.deepcopy(model)}
    adapters = Adapters(model, **options)
    for name in configs:
        adapters.load(name, folder / name)
    return adapters, references


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=SLOW) for kind in KINDS])
def test_each_row_has_pefts_logits(device, kind, tmp_path):
    model, ids = mixture(kind, device, num_hidden_layers=2), prompts(6, device)
    configs = {
        "all": {"target_parameters": WITH_ROUTER["target_parameters"]} if kind == "gpt_oss" else {"use_rslora": True},
        "down": {"r": 3, "target_modules": [], "target_parameters": ["layers.1.mlp.experts.down_proj"]},
    }
    adapters, references = serving(model, tmp_path, configs)
    references["old"] = old_stacks_adapter(references[None], tmp_path / "old", STACKS)
    for name in ("pairs", "old"):
        adapters.load(name, tmp_path / name)
    with adapters.use(names := ["all", None, "pairs", "down", "old", "all"]):
        assert_same_logits(model(ids).logits, in_turn(references, names, ids))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", pytest.param("opweave", marks=SLOW)])
def test_the_last_adapter_counts_and_the_model_comes_back(device, implementation, tmp_path):
    model, ids, names = mixture(device=device), prompts(3, device), [None, "a", "b"]
    references = {name: in_peft(model, saved_adapter(model, tmp_path / name, **WITH_ROUTER)) for name in "ab"}
    expected = in_turn(references | {None: model}, names, ids)
    model.set_experts_implementation(implementation)

    def state():
        logits = model(ids).logits.tolist()
        return logits, repr(model), [sorted(vars(module)) for module in model.modules()], list(model.state_dict())

    before = state()
    with Adapters(model, slots=2, **RESERVED) as adapters:
        for name in "ab":
            adapters.load(name, tmp_path / name)
        with adapters.use(names):
            assert_same_logits(model(ids).logits, expected)
            assert copy.deepcopy(model)(ids).logits.tolist() == before[0]
        assert model(ids).logits.tolist() == before[0]
    assert state() == before


@SLOW
def test_beams_keep_their_rows_adapter(device, tmp_path):
    model, ids = mixture(device=device), prompts(3, device)
    adapters, references = serving(model, tmp_path, {"a": WITH_ROUTER, "b": ON_STACKS}, **RESERVED)
    options = {"input_ids": ids, "attention_mask": ids > 0, "num_beams": 2, "max_new_tokens": 4, "do_sample": False}
    expected = [references[name].generate(**options)[row].tolist() for row, name in enumerate(["b", None, "a"])]
    assert expected != model.generate(**options).tolist()
    with adapters.use(["b", None, "a"]):
        assert model.generate(**options).tolist() == expected


@SLOW
def test_other_names_do_not_compile_again(device, tmp_path):
    model, ids = mixture(device=device), prompts(3, device)
    adapters, references = serving(model, tmp_path, {"a": WITH_ROUTER, "b": ON_STACKS}, **RESERVED)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for names, stance in ((["a", None, "b"], "default"), (["b", "a", "a"], "fail_on_recompile")):
        expected = in_turn(references, names, ids)
        with adapters.use(names), torch.compiler.set_stance(stance):
            assert_same_logits(compiled(ids, use_cache=False).logits, expected)


def test_a_graph_follows_use_and_swaps(cuda, tmp_path):
    model, ids, graph = mixture(device=cuda), prompts(3, cuda), torch.cuda.CUDAGraph()
    adapters, references = serving(model, tmp_path, {"a": WITH_ROUTER, "b": ON_STACKS}, **RESERVED)
    mask = torch.ones(1, 1, 5, 5, dtype=torch.bool, device=cuda).tril()  # so that the model reads no input's values

    def replay(names):
        graph.replay()
        assert_same_logits(logits, in_turn(references, names, ids))

    with adapters.use(["a", None, "b"]):
        model(ids, use_cache=False, attention_mask=mask)
        with torch.cuda.graph(graph):
            logits = model(ids, use_cache=False, attention_mask=mask).logits
    replay(["a", None, "b"])
    adapters.load("b", tmp_path / "pairs")
    replay(["a", None, "pairs"])
    with adapters.use(["b", "a", "a"]):
        replay(["pairs", "a", "a"])
    adapters.unload("a")
    replay(["pairs", None, None])


@SLOW
def test_a_router_in_f32_keeps_its_logits_for_rows_without_an_adapter(device, tmp_path):
    model = mixture("deepseek_v3", device).bfloat16()
    router, x = model.model.layers[0].mlp.gate, torch.randn(2, 32, device=device).bfloat16()
    saved_adapter(model, tmp_path, target_modules=[], target_parameters=["gate.weight"])
    base, theirs = router(x)[0], in_peft(model, tmp_path).model.model.layers[0].mlp.gate(x)[0]
    adapters = Adapters(model, targets=["gate"])
    adapters.load("a", tmp_path)
    with adapters.use([None, "a"]):
        logits = router(hidden_states=x)[0]
    assert torch.equal(logits[0], base[0])
    assert (logits[1] - theirs[1]).norm() < 0.1 * (theirs[1] - base[1]).norm()


def test_a_router_that_would_skip_its_adapter_is_refused(device, tmp_path):
    model = mixture(device=device)
    router = model.model.layers[0].mlp.gate
    saved_adapter(model, tmp_path, target_modules=[], target_parameters=["gate.weight"])
    router.forward = lambda x: x @ router.weight.T
    adapters = Adapters(model, targets=["gate"])
    adapters.load("a", tmp_path)
    with (
        pytest.raises(ArgumentError, match=r"mlp\.gate has an adapter, and .* does not call linear"),
        adapters.use("a"),
    ):
        router(torch.ones(2, 32, device=device))


@SLOW
def test_the_benchmark_times_nothing_that_leaves_out_the_adapters(monkeypatch):
    (row,) = bench.experts_per_token(cpu := torch.device("cpu")).rows
    assert row.keys() == {"Way", "Base", "8 loaded", "Over the base"}
    monkeypatch.setattr(Adapters, "use", lambda *_: nullcontext())
    with pytest.raises(MismatchError, match="Adapters is off by"):
        bench.experts_per_token(cpu)
