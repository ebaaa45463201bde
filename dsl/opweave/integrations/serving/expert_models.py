"""The expert layers that a host hands over for a model, from the model's config.json alone."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from ...errors import ArgumentError
from ...tune.mixtures import Mixture, mixtures
from ...tune.model_config import read_config
from ...tune.quantization import FP8_IN_BLOCKS, Format, format_of
from .experts import FP8_BLOCK, OTHER_QUANTIZATION, Activation
from .variants import Host, Routed


def expert_layers(
    host: Host, config: Path, dtype: torch.dtype, rank: int, shards: int, expert_shards: int, fully_sharded: bool
) -> list[Routed]:
    if host == "vllm" and expert_shards not in (1, shards):
        raise ArgumentError(f"--ep is {expert_shards}, and vllm deals the experts to all {shards} shards or to none")
    fields = read_config(config)
    found, stored = mixtures(fields, shards, expert_shards), format_of(fields)
    is_fp8 = stored == Format("fp8", FP8_IN_BLOCKS)
    reasons = {
        OTHER_QUANTIZATION: not is_fp8 and stored != Format("dense"),
        f"a shard of no whole blocks of {FP8_BLOCK}": is_fp8 and any(one.inner % FP8_BLOCK for one in found),
        "--fully-sharded": fully_sharded and shards > expert_shards,
    }
    if found and (reason := next(filter(reasons.get, reasons), None)):
        warnings.warn(
            f"{fields.source}: its experts are left out, since {host} keeps those with {reason}", stacklevel=1
        )
        return []
    return [
        Routed(
            dtype, one.experts, one.top, one.hidden, one.inner, rank, Activation(one.activation),
            gate_up_as=parts, is_split=host == "vllm" and parts > 1, has_bias=one.has_bias, is_fp8=is_fp8,
            mapped_from=one.experts * one.shards if host == "vllm" and one.shards > 1 else None,
        )
        for one in found
        for parts in _gate_up_as(host, one)
    ]  # fmt: skip


def _gate_up_as(host: Host, mixture: Mixture) -> Iterator[int]:
    """vLLM gives gate and up one A or two by the model's class and by a flag, and the config tells neither."""
    is_gated = mixture.activation != "relu2"
    if is_gated and (host, mixture.activation) != ("vllm", "swigluoai"):
        yield 2
    if host == "vllm" or not is_gated:
        yield 1
