"""What is particular to the SGLang back end."""

import json
from unittest import mock

import pytest
import sglang
from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.overrides import resolution_result
from sglang.srt.lora.backend import lora_registry
from sglang.srt.lora.lora_overlap_loader import LoRAOverlapLoader
from sglang.srt.runtime_context import get_context, get_lora

import opweave
from checks import check
from opweave.integrations.sglang import register


@pytest.mark.parametrize(("written", "kind"), [("opweave", "OpweaveLoRABackend"), ("triton_v2", "TritonV2LoRABackend")])
def test_only_its_name_turns_it_on(host, written, kind):
    arguments = host.parsed("--lora-backend", written)
    arguments.resolve_once()
    with mock.patch.object(get_context(), "_server_args", arguments):
        found = lora_registry.get_backend_from_name(resolution_result(arguments, "lora_backend"))
    assert (found.__name__, found.name) == (kind, "triton_v2")


def test_the_default_stays(host):
    (arguments := host.parsed()).resolve_once()
    assert resolution_result(arguments, "lora_backend") == "csgmv"


def test_experts_get_the_fast_runner(host, block, tmp_path):
    from sglang.srt.arg_groups.lora_hook import resolve_lora_moe_runner_backend
    from sglang.srt.arg_groups.overrides import run_post_process_pass

    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps(block.config | config | {"dtype": "bfloat16"}))
    arguments = host.parsed("--lora-backend", "opweave", "--enable-lora", "--lora-target-modules", "all")
    arguments.resolve_once()
    with mock.patch("sglang.srt.arg_groups.lora_hook.model_config_of") as model_config_of:
        model_config_of.return_value = sglang.srt.configs.model_config.ModelConfig(str(tmp_path))
        run_post_process_pass(arguments, resolve_lora_moe_runner_backend)
    assert resolution_result(arguments, "moe_runner_backend").startswith("lora_")


def test_an_unsupported_version_stops_only_a_start_with_it(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    monkeypatch.setattr(choices, "LORA_BACKEND_CHOICES", [])
    monkeypatch.setattr(lora_registry, "LORA_SUPPORTED_BACKENDS", {"triton_v2": lora_registry.create_triton_v2_backend})
    register()
    assert lora_registry.get_backend_from_name("triton_v2").__name__ == "TritonV2LoRABackend"
    with pytest.raises(
        opweave.BackendError, match=r"supports SGLang ~=1.0.1, and this is SGLang 1.1.0.*--lora-backend"
    ):
        lora_registry.get_backend_from_name("opweave")


@pytest.mark.usefixtures("gpu")
def test_the_hosts_own_back_end_agrees(host, block, ran):
    requests = [(block.adapter(16, 2), 9), (None, 2), (block.adapter(4), 3)]
    check(host.Server(block, slots=3, rank=16, ours=False), requests)
    assert not ran


@pytest.mark.usefixtures("gpu")
def test_adapters_load_while_another_is_served(host, block):
    with get_lora().override(enable_lora_overlap_loading=True):
        server = host.Server(block, slots=2, rank=16)
        loader, running = LoRAOverlapLoader(server.manager), block.adapter(16)
        server.select([(running, 1)])
        for rank in (16, 4, 8):
            name = server.register(coming := block.adapter(rank, 2))
            while not loader.try_overlap_load_lora(name, {server.register(running)}):
                check(server, [(running, 3)])
            check(server, [(running, 1), (coming, 1)])
