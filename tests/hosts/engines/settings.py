"""The engines that each host can be, by name."""

from dataclasses import dataclass, field
from importlib.util import find_spec

HOST = next((name for name in ("vllm", "sglang") if find_spec(name)), None)
BASE, OURS = "base", "opweave"


@dataclass(frozen=True)
class Setting:
    environment: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


def _vllm(plug_in="0", dual_stream="0"):
    return Setting({"VLLM_USE_OPWEAVE": plug_in, "VLLM_LORA_ENABLE_DUAL_STREAM": dual_stream})


SETTINGS = {
    "vllm": {BASE: _vllm(), "default": _vllm(), "dual-stream": _vllm(dual_stream="1"), OURS: _vllm(plug_in="1")},
    "sglang": {
        BASE: Setting(),
        "csgmv": Setting(options={"lora_backend": "csgmv"}),  # its default
        "triton_v2": Setting(options={"lora_backend": "triton_v2"}),
        OURS: Setting(options={"lora_backend": "opweave"}),
    },
}.get(HOST, {})
PEERS = [name for name in SETTINGS if name not in (BASE, OURS)]


def options_of(name, given):
    """A key that is an engine's name holds options for that engine alone."""
    shared = {key: value for key, value in given.items() if key not in SETTINGS}
    return SETTINGS[name].options | shared | given.get(name, {})
