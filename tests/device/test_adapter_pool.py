"""Loading, swapping and unloading while a model serves."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from adapting import assert_same_logits, edit_config, expected_logits, prompts, saved_adapter, tiny
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters
from opweave.integrations.transformers.slots import Slots
from opweave.runtime.backend import backend_for

CONFIGS = {
    "qkv": {"r": 16, "target_modules": ["q_proj", "k_proj", "v_proj"]},
    "q": {"target_modules": ["q_proj"]},
    "all": {},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: saved_adapter(tiny(), tmp_path_factory.mktemp(name), **config) for name, config in CONFIGS.items()}


def serving(device, folders, **options):
    """`check(names)` compares a batch of three rows with PEFT's logits for those folders."""
    model, ids = tiny(device=device), prompts(3, device)
    by_name = {name: expected_logits(model, [folders.get(name)] * 3, ids) for name in (*folders, None)}

    @torch.no_grad()
    def check(names, logits=None):
        expected = torch.stack([by_name[name][row] for row, name in enumerate(names)])
        assert_same_logits(model(ids).logits if logits is None else logits, expected)

    return SimpleNamespace(model=model, ids=ids, check=check, adapters=Adapters(model, **options))


def test_a_reused_slot_is_like_a_fresh_one_and_compiles_nothing(device, folders):
    served = serving(device, folders, slots=1)
    compiled, counts = backend_for(served.ids.device)._by_source, set()
    for name in ("qkv", "q", "all"):
        served.adapters.load("only", folders[name])
        with served.adapters.use(["only", None, "only"]):
            served.check([name, None, name])
        counts.add(len(compiled))
    assert len(counts) == 1
    with pytest.raises(ArgumentError, match="a free slot, and all 1 are taken"):
        served.adapters.load("another", folders["q"])


def test_a_failed_load_leaves_the_pool_as_it_was(device, folders, tmp_path, monkeypatch):
    served = serving(device, folders)
    served.adapters.load("kept", folders["all"])
    wide, empty, made = saved_adapter(tiny(), tmp_path, r=32), Slots.empty, []

    def out_of_memory(*arguments):
        made.append(empty(*arguments))
        if len(made) > 3:
            raise torch.OutOfMemoryError
        return made[-1]

    before = served.adapters.nbytes
    monkeypatch.setattr(Slots, "empty", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        served.adapters.load("kept", wide)
    with pytest.raises(ArgumentError, match="rank 31"):
        served.adapters.load("kept", edit_config(wide, r=31))
    assert (served.adapters.names, served.adapters.nbytes) == (("kept",), before)
    with served.adapters.use("kept"):
        served.check(["all"] * 3)


def test_an_adapter_in_use_stays_while_others_come_and_go(device, folders):
    served = serving(device, folders)
    adapters = served.adapters
    adapters.load("q", folders["q"])
    with adapters.use(["q", None, "q"]):
        served.check(["q", None, "q"])
        for refused in (lambda: adapters.unload("q"), lambda: adapters.load("q", folders["all"])):
            with pytest.raises(ArgumentError, match="'q' while it is in use"):
                refused()
        with pytest.raises(ArgumentError, match="is active"):
            adapters.remove()
        for number in range(9):  # the pool grows
            adapters.load(str(number), folders["all"])
        with adapters.use(["8", "q", None]):
            served.check(["all", "q", None])
        adapters.unload("8")
        served.check(["q", None, "q"])
    served.check([None] * 3)
    adapters.unload("q")
    with pytest.raises(ArgumentError, match="no adapter is named 'q'"), adapters.use(["q"]):
        pass


def test_threads_use_different_adapters_at_once(device, folders):
    served, together = serving(device, folders), threading.Barrier(3, timeout=120)
    for name, folder in folders.items():
        served.adapters.load(name, folder)

    def serve(names):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext(), served.adapters.use(names):
            together.wait()
            for _ in range(10):
                served.check(names)

    with ThreadPoolExecutor(2) as threads:
        jobs = [threads.submit(serve, names) for names in (["q", "all", None], ["qkv", None, "q"])]
        together.wait()
        for number in range(7):
            served.adapters.load(str(number), folders["qkv"])
        served.check([None] * 3)
        for job in jobs:
            job.result()


def test_a_layer_follows_its_weight_and_its_input_from_call_to_call(device, folders):
    model, ids = tiny(device=device), prompts(3, device)
    layer, adapters = model.model.layers[0].self_attn.q_proj, Adapters(model)
    adapters.load("q", folders["q"])
    x = model.model.embed_tokens(ids)
    with adapters.use(["q", None, "q"]):
        first = layer(x)
        with torch.no_grad():
            assert all(
                torch.equal(layer(same), first)
                for same in (x, x.clone(), x.transpose(0, 1).contiguous().transpose(0, 1))
            )
            base = x @ layer.weight.T
            layer.weight.data = 2 * layer.weight.data
            assert_same_logits(layer(x), first + base)
        assert layer(x.requires_grad_()).grad_fn


def test_removing_gives_the_model_back(device, folders):
    model, ids = tiny(device=device), prompts(3, device)

    def state():
        tensors = {name: (tensor.data_ptr(), tensor.tolist()) for name, tensor in model.state_dict().items()}
        return repr(model), [sorted(vars(module)) for module in model.modules()], tensors, model(ids).logits.tolist()

    before = state()
    with Adapters(model) as adapters:
        adapters.load("all", folders["all"])
        with adapters.use("all"):
            assert model(ids).logits.tolist() != before[-1]
        with pytest.raises(ArgumentError, match="has Adapters already"):
            Adapters(model)
    assert state() == before
    with pytest.raises(ArgumentError, match="were removed"):
        adapters.load("all", folders["all"])
    assert Adapters(model).names == ()


def test_a_graph_follows_use_and_swaps(cuda, folders, tmp_path):
    served, graphs = serving(cuda, folders, slots=3), [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    adapters, results = served.adapters, []

    def replay(names):
        for graph, logits in zip(graphs[::-1], results[::-1]):
            graph.replay()
            served.check(names, logits)

    adapters.load("a", folders["qkv"])
    with adapters.use(["a", None, "a"]):
        served.check(["qkv", None, "qkv"])
        for graph in graphs:
            with torch.cuda.graph(graph), torch.no_grad():
                results.append(served.model(served.ids, use_cache=False, attention_mask=causal(cuda)).logits)
    replay(["qkv", None, "qkv"])
    adapters.load("a", folders["q"])
    adapters.load("b", folders["all"])
    replay(["q", None, "q"])
    with adapters.use([None, "b", "a"]):
        with adapters.use(["b", "b", "b"]):
            replay(["all"] * 3)
        replay([None, "all", "q"])
    adapters.unload("a")
    adapters.load("c", folders["qkv"])
    replay([None, "all", None])
    for name, config, cause in (("wide", {"r": 32}, "rank 32"), ("dora", {"use_dora": True}, "without DoRA")):
        with pytest.raises(ArgumentError, match=cause):
            adapters.load(name, saved_adapter(tiny(), tmp_path / name, **config))
    replay([None, "all", None])


def causal(device):
    """Given a whole mask, the model does not look at its inputs' values."""
    return torch.ones(1, 1, 5, 5, dtype=torch.bool, device=device).tril()


def test_a_thousand_loads_take_no_more_memory(cuda, folders):
    served, sizes = serving(cuda, folders), []
    for step in range(1000):
        served.adapters.load(f"number {step}", folders["q"])
        if step % 333 == 0:
            with served.adapters.use(f"number {step}"):
                served.check(["q"] * 3)
            gc.collect()
            sizes.append((torch.cuda.memory_allocated(), len(gc.get_objects())))
        served.adapters.unload(f"number {step}")
    assert sizes[-1][0] == sizes[1][0]
    assert sizes[-1][1] < sizes[1][1] + 100
