"""An adapter for each request of continuous batching, and `warm`."""

import pytest
import torch
import transformers as tf
from transformers.generation.continuous_batching.model_runner import ModelRunner

from adapting import prompts, saved_adapter, tiny
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters, quantize
from opweave.runtime.backend import backend_for
from opweave.runtime.op import overriding
from owning import Q, resized, served

NEW, SHARED = 4, list(range(10, 23))
PAGE = "page_size" if hasattr(tf.ContinuousBatchingConfig, "page_size") else "block_size"


def options(sequences=1, **sizes):
    """Prompts come in chunks among decoded tokens, and fill several pages."""
    generation = tf.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1, pad_token_id=0)
    generation.num_return_sequences = sequences
    sizes = {"num_blocks": 64, PAGE: 4, "max_batch_tokens": 8, "max_requests_per_batch": 4} | sizes
    return {"generation_config": generation, "continuous_batching_config": tf.ContinuousBatchingConfig(**sizes)}


def in_a_batch(model, inputs, settings=None, **keywords):
    results = model.generate_batch(inputs, **settings or options(), progress_bar=False, **keywords)
    assert not [one.error for one in results.values() if one.error]
    return [one.generated_tokens for one in results.values()]


def alone(model, prompt):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, max_new_tokens=NEW, do_sample=False)[0, -NEW:].tolist()


def with_adapters(device, folder):
    model, wide = tiny(device=device), {"lora_alpha": 32}
    made = {
        "a": (model, wide),
        "b": (model, wide),
        "head": (model, wide | {"modules_to_save": ["lm_head", "norm"]}),
        "tokens": (resized(model, 98), wide | {"trainable_token_indices": [97, 11], "save_embedding_layers": True}),
    }
    adapters, theirs = served(model, folder, made)
    assert len({tuple(alone(one, SHARED)) for one in theirs.values()}) == len(theirs)
    return model, adapters, theirs


@pytest.fixture
def serving(device, tmp_path, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("gc.collect", lambda *_: 0)  # a manager calls it as it stops, which is most of its time
    return with_adapters(device, tmp_path)


def check_requests(model, adapters, theirs, settings, sequences=1):
    names = ["a", None, "head", "b", "tokens", "a", "tokens", None]
    inputs = [SHARED, SHARED, SHARED, SHARED, SHARED, [5, 6, 7], [97], SHARED[:9]]
    expected = [alone(theirs[name], prompt) for name, prompt in zip(names, inputs) for _ in range(sequences)]
    with adapters.use(names):
        assert in_a_batch(model, inputs, settings) == expected


@pytest.mark.parametrize(
    "sizes", [{}, {"num_blocks": 7, "safety_margin": 0.0}, {"sequences": 2}], ids=["plain", "restarted", "forked"]
)
def test_each_request_gives_what_it_gives_alone(serving, sizes):
    if "sequences" in sizes:
        pytest.importorskip("transformers", "5.19")  # until then generate_batch drops a request's forks
    check_requests(*serving, options(**sizes), sizes.get("sequences", 1))
    assert not serving[1]._pool.is_captured


@pytest.mark.parametrize("is_async", [False, True])
def test_in_graphs(cuda, is_async, tmp_path):
    model, adapters, theirs = with_adapters(cuda, tmp_path)
    settings = options(use_cuda_graph=True, use_async_batching=is_async)
    assert in_a_batch(model, [SHARED], settings, persistent_manager=True) == [alone(theirs[None], SHARED)]
    for number in range(2):
        got = in_a_batch(model, [SHARED] * 2, settings, persistent_manager=True, adapter=["head", "b"])
        assert got == [alone(theirs[name], SHARED) for name in ("head", "b")]
        for more in range(5):  # the pool grows
            adapters.load(f"{number} {more}", tmp_path / "head")
    check_requests(model, adapters, theirs, settings)


def test_padded_steps_that_choose_on_the_device_as_a_graph_does(cpu, tmp_path, monkeypatch):
    model, adapters, theirs = with_adapters(cpu, tmp_path)
    adapters.load("cache", saved_adapter(tiny(), tmp_path, target_modules=Q, modules_to_save=["layers.1.self_attn"]))
    with pytest.raises(ArgumentError, match="writes to the cache; serve it with generate"):
        in_a_batch(model, [SHARED], adapter="cache")
    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr("opweave.integrations.transformers.switches.is_capturing", lambda: True)
    check_requests(model, adapters, theirs, options(q_padding_interval_size=4, kv_padding_interval_size=16))


def test_names_must_fit_the_requests(serving):
    model, adapters, theirs = serving
    for names, name in (("a", "a"), (["b", "b"], "b"), ([None, None], None)):
        with adapters.use(names):
            assert in_a_batch(model, [SHARED]) == [alone(theirs[name], SHARED)]
    with pytest.raises(ArgumentError, match="2 names for 3 requests"), adapters.use(["a", "b"]):
        in_a_batch(model, [SHARED] * 3)
    for adapter, message in (("c", "no adapter is named 'c'"), (3, "adapter is 3"), (["a"] * 2, "2 names for 1")):
        with pytest.raises(ArgumentError, match=message):
            in_a_batch(model, [SHARED], adapter=adapter)


def test_blocks_are_shared_within_an_adapter_and_no_further(serving, tmp_path):
    model, adapters, theirs = serving
    embedded = []
    manager = model.init_continuous_batching(**options(use_cuda_graph=False, use_async_batching=False))
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: embedded.append(given[0].numel()))

    def is_cached(name, like):
        embedded.clear()
        manager.add_request(SHARED, adapter=name)
        assert manager.get_result(timeout=120).generated_tokens == alone(theirs[like], SHARED)
        return sum(embedded) < len(SHARED)

    manager.start()
    try:
        assert [is_cached(name, name) for name in ("a", None, "b", "a", None)] == [False, False, False, True, True]
        adapters.load("a", tmp_path / "head")  # a request that has ended holds nothing
        assert [is_cached("a", "head") for _ in range(2)] == [False, True]
        adapters.load("a", tmp_path / "b", trainable=True)
        assert not is_cached("a", "b")
        for parameter in adapters.parameters():
            parameter.data.zero_()
        assert not is_cached("a", None)
    finally:
        manager.stop()


def test_a_manager_holds_the_adapters_that_it_needs(serving):
    model, adapters, theirs = serving
    with adapters.use("a"):
        manager = model.init_continuous_batching(**options())
    with adapters.use("b"):
        names = {manager.add_request(SHARED): "b", manager.add_request(SHARED, adapter=None): None}
    names[manager.add_request(SHARED)] = "a"
    manager.cancel_request(manager.add_request(SHARED, adapter="head"))
    for refused in (lambda: adapters.unload("b"), adapters.remove):
        with pytest.raises(ArgumentError, match=r"in use|continuous batching runs"):
            refused()
    manager.start()
    try:
        for result in (manager.get_result(timeout=120) for _ in names):
            assert result.generated_tokens == alone(theirs[names[result.request_id]], SHARED)
        adapters.unload("b")
        adapters.unload("head")
        with pytest.raises(ArgumentError, match="'a' while it is in use"):
            adapters.unload("a")
    finally:
        manager.stop(keep_for_next_session=True)
    assert in_a_batch(model, [SHARED], persistent_manager=True) == [alone(theirs[None], SHARED)]
    adapters.remove()
    assert in_a_batch(model, [SHARED], persistent_manager=True) == [alone(theirs[None], SHARED)]


@pytest.mark.parametrize("is_quantized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_after_warm_serving_compiles_nothing(device, is_quantized, tmp_path, monkeypatch):
    model = tiny(device=device, num_hidden_layers=1)
    if is_quantized:
        quantize(model, "int4", group_size=32, skip=["gate_proj", "up_proj", "down_proj"])
    adapters, backend = Adapters(model, targets=Q), backend_for(model.device)
    adapters.create("new", target_modules=Q)
    with pytest.raises(ArgumentError, match="max_tokens is 0"):
        adapters.warm(0)
    monkeypatch.setattr(backend, "_by_source", {})
    with overriding():  # so that no earlier test has prepared these calls
        adapters.warm(max_tokens=70)
        loaded = set(backend._by_source)
        for rows, length in ((1, 1), (2, 6), (3, 23)):
            with torch.no_grad(), adapters.use(["new", None, "new"][:rows]):
                model(prompts(rows, device, length))
            model(prompts(rows, device, length))
    assert loaded and set(backend._by_source) == loaded
