"""What is particular to the vLLM plug-in."""

import os
from contextlib import contextmanager
from dataclasses import fields
from unittest import mock

from bare import DEVICE, DTYPE, ON_GPU

import pytest
import torch
import vllm
from vllm import envs
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.lora.layers import LoRAMapping
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.layers import linear

import opweave
from block import Block, assert_right, rows_of
from checks import check, child, output_of, programs_compiled, programs_used, report_in
from opweave.integrations.vllm import register
from opweave.integrations.vllm.routing import Routing


@pytest.mark.parametrize(("value", "hooks"), [(None, False), ("0", False), ("", False), ("1", True), ("True", True)])
def test_the_switch_hooks_and_keys_the_compile_cache(value, hooks, monkeypatch):
    monkeypatch.delenv("VLLM_USE_OPWEAVE", raising=False)
    if value is not None:
        monkeypatch.setenv("VLLM_USE_OPWEAVE", value)
    with mock.patch("opweave.integrations.vllm._hook_before_first_wrapper") as hook:
        with mock.patch.dict(envs.environment_variables):
            envs.environment_variables.pop("VLLM_USE_OPWEAVE", None)
            register()
            assert hook.called == bool(envs.compile_factors().get("VLLM_USE_OPWEAVE")) == hooks


def test_a_bad_switch_or_version_stops_the_start(monkeypatch):
    monkeypatch.setattr(vllm.plugins, "plugins_loaded", False)
    monkeypatch.setenv("VLLM_USE_OPWEAVE", "fast")
    with pytest.raises(opweave.ArgumentError, match="VLLM_USE_OPWEAVE is 'fast', expected 1 or 0"):
        vllm.plugins.load_general_plugins()
    monkeypatch.setattr(vllm.plugins, "plugins_loaded", False)
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    monkeypatch.setenv("VLLM_USE_OPWEAVE", "1")
    with pytest.raises(opweave.BackendError, match=r"vLLM >=0.35.0,<0.37, and this is vLLM 0.37.0.*unset VLLM_USE"):
        vllm.plugins.load_general_plugins()
    monkeypatch.delenv("VLLM_USE_OPWEAVE")
    register()


def test_the_hosts_own_back_end_agrees(host, block, ran):
    requests = [(block.adapter(16, 2), 9), (None, 2), (block.adapter(4), 3)]
    check(host.Server(block, slots=2, rank=16, ours=False), requests)
    assert not ran


def tensors_of(wrapper):
    metas = wrapper.token_mapping_meta, wrapper.prompt_mapping_meta
    values = [*vars(wrapper).values(), *(getattr(meta, field.name) for meta in metas for field in fields(meta))]
    return [value for value in values if isinstance(value, torch.Tensor)]


@contextmanager
def behind_a_long_kernel():
    """On a GPU, fails if the block waits for the stream."""
    if ON_GPU:
        torch.cuda._sleep(4 * 10**9)
    yield
    assert not (ON_GPU and torch.cuda.current_stream().query())


def test_a_wrapper_gets_the_hosts_metadata_without_waiting_for_the_gpu():
    config = LoRAConfig(max_lora_rank=16, max_loras=3, specialize_active_lora=True)
    theirs, ours = (PunicaWrapperGPU(16, 4, torch.device(DEVICE), lora_config=config) for _ in range(2))
    for tensor, same in zip(tensors_of(ours), tensors_of(theirs)):
        tensor.copy_(same)
    Routing.of(ours, slots=3)
    batches = [((7, 7, 7, 0, 5, 5, 9), (7, 0, 5, 9)), ((0, 0), (0,)), ((9, 5, 5), (9, 5)), ((), ())]

    def update(wrapper, some):
        for tokens, sampled in some:
            wrapper.update_metadata(LoRAMapping(tokens, sampled, is_prefill=True), [5, 9, 7], 4, 100)

    def assert_alike():
        torch.testing.assert_close(tensors_of(ours), tensors_of(theirs), rtol=0, atol=0)
        assert (ours.indices_len, ours.is_prefill) == (theirs.indices_len, theirs.is_prefill)

    for batch in batches:
        update(theirs, [batch]), update(ours, [batch])
        assert_alike()
    update(theirs, batches[:2])
    with behind_a_long_kernel():
        update(ours, batches[:2])
    assert_alike()


def test_the_language_models_first_batch_compiles_for_the_tower_too(host, block):
    """vLLM gives a tower a wrapper of its own, for more rows, and no batch until an image comes."""
    language = host.Server(block, slots=2, rank=16, most_tokens=8)
    tower = host.Server(Block(hidden=192, inner=320), slots=2, rank=16, most_tokens=40)
    at_the_start, _ = programs_compiled(lambda: language.select([(None, 1)]))
    image = [(tower.block.adapter(8), 40)]
    later, used = programs_compiled(lambda: programs_used(lambda: check(tower, image)))
    assert used <= at_the_start and not later


@pytest.mark.parametrize("form", ["plain", "quantized", "fully_sharded"])
def test_a_batch_axis_in_inference_mode(host, block, form):
    server = host.Server(block, slots=2, rank=16, **{} if form == "plain" else {form: True})
    requests = [(block.adapter(16, 2), 4), (None, 2)]
    with torch.inference_mode():
        server.select(requests)
        for name, layer in server.layers[0].items():
            x = block.inputs(name, 6)
            assert_right(layer(x[None])[0], block.expected(name, x, rows_of(requests))[None])


class Router(linear.ReplicatedLinear):
    def forward(self, x):
        return 2 * super().forward(x)[0].double().float(), None


@pytest.mark.parametrize(
    ("kind", "gain", "spec"), [(linear.ReplicatedLinear, 1, "lora_linear"), (Router, 2, "add_lora")]
)
def test_a_replicated_layer_keeps_its_own_forward(host, block, kind, gain, spec, ran):
    server, adapter = host.Server(block, slots=2, rank=16), block.adapter(8, parts=["up_proj"])
    with set_current_vllm_config(server.config), torch.device(DEVICE):
        base = kind(block.hidden, block.inner, bias=False, params_dtype=DTYPE)
        layer = server.adapted(server.filled(base, block.weight("up_proj")), ["up_proj"])
    server.select([(adapter, 3)])
    x = block.inputs("gate_up_proj", 4)
    expected = block.product("up_proj", x, [adapter] * 3) + (gain - 1) * block.product("up_proj", x, [])
    assert_right(layer(x)[0], expected)
    assert ran == [spec]


def test_adapters_of_another_dtype(host, block):
    server = host.Server(block, slots=2, rank=16, lora_dtype=torch.float16)
    server.select(requests := [(block.adapter(8), 3), (None, 1)])
    x = block.inputs("down_proj", 4)
    got = server.layers[0]["down_proj"](x)[0]
    assert got.dtype == DTYPE
    torch.testing.assert_close(got.double(), block.expected("down_proj", x, rows_of(requests)), atol=0.06, rtol=0)


def test_one_pair_for_several_slices(host, block):
    """As a checkpoint has it whose q and k are one module."""
    server, adapter = host.Server(block, slots=2, rank=16), block.adapter(8, parts=["q_proj", "k_proj"])
    (a, of_q), (_, of_k) = adapter.pairs.values()
    adapter.pairs["k_proj"] = a, of_k
    server.select([(adapter, 3)])
    layer, x = server.layers[0]["qkv_proj"], block.inputs("qkv_proj", 3)
    layer.set_lora(server.slot_of(adapter), [a, None], [torch.cat([of_q, of_k]), None])
    assert_right(layer(x)[0], block.expected("qkv_proj", x, [adapter] * 3))


def test_a_model_may_ask_a_layer_for_some_of_its_slices(host, block):
    server, adapter = host.Server(block, slots=2, rank=16), block.adapter(8)
    server.select([(adapter, 3), (None, 1)])
    layer, x = server.layers[0]["gate_up_proj"], block.inputs("gate_up_proj", 4)
    y = x @ block.weight("up_proj").T
    layer.punica_wrapper.add_lora_linear(y, x, layer.lora_a_stacked[1:], layer.lora_b_stacked[1:], 1.0, (block.inner,))
    assert_right(y, block.product("up_proj", x, [adapter] * 3))


@pytest.mark.usefixtures("gpu")
def test_dual_stream_is_left_out_of_our_layers(host, block, ran):
    with mock.patch.dict(os.environ, VLLM_LORA_ENABLE_DUAL_STREAM="1"):
        check(host.Server(block, slots=2, rank=16, quantized=True), [(block.adapter(8), 3), (None, 1)])
    assert ran == ["add_lora"] * 4


@pytest.mark.usefixtures("gpu")  # on a CPU, vLLM does not compile a model with LoRA
def test_off_on_and_off_again_with_a_warm_compile_cache(tmp_path):
    def started(switch, number):
        cache = {"VLLM_CACHE_ROOT": str(tmp_path), "VLLM_USE_OPWEAVE": switch}
        return child("vllm_compiled.py", tmp_path / f"meeting-{number}", **cache)

    off, on = (report_in(output_of(started(switch, switch))) for switch in "01")
    off_again, on_again = (report_in(output_of(process)) for process in [started("0", 2), started("1", 3)])
    assert off == {"ours": [], "the host's": True, "from the cache": False}
    specs = ["add_lora", "bgmv_expand_slice", "bgmv_shrink", "lora_linear"]
    assert on == {"ours": specs, "the host's": False, "from the cache": False}
    assert (off_again, on_again) == (off | {"from the cache": True}, on | {"from the cache": True})
