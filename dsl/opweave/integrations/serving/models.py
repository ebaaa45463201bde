"""The layers that a host makes for a model, from the model's config.json alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...errors import ArgumentError
from ...tune.model_config import projections, read_config
from .variants import Host, Layer, Sharded, Whole

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# Fused or not, and with a bias or not: the config tells neither, since a server may quantize as it loads.
_FORMS = ((True, False), (True, True), (False, False))


def model_layers(
    host: Host, config: Path, rank: int, shards: int, fully_sharded: bool, settings: Mapping[str, Any]
) -> list[Layer]:
    for name in settings.keys() - {"F"}:
        raise ArgumentError(f"{name} cannot be given with --host, which takes only a dtype, as in F=bf16")
    if fully_sharded and host != "vllm":
        raise ArgumentError(f"--fully-sharded is a layout of vllm, not of {host}")
    if fully_sharded and rank % shards:
        raise ArgumentError(f"--rank is {rank}, which the tensor-parallel size {shards} does not divide")
    fields = read_config(config)
    if (dtype := _DTYPES.get(name := str(settings.get("F") or fields.dtype()))) is None:
        raise ArgumentError(f"F is {name!r}, expected {' or '.join(_DTYPES)}")
    shapes = list(projections(fields, shards))
    layers: list[Layer] = []
    if not fully_sharded or shards == 1:  # with one shard, vLLM keeps gate_up whole
        layers += [Whole(host, dtype, width, slices, rank, *form) for width, slices in shapes for form in _FORMS]
    if fully_sharded:
        for width, slices in shapes[0::2]:  # split by columns
            layers.append(Sharded(dtype, width, slices, rank, rank // shards, 0, sum(slices)))
        for width, (hidden,) in shapes[1::2]:  # split by rows
            own = fields.share("hidden_size", hidden, shards)
            layers += [Sharded(dtype, width, (own,), rank, rank, shard * own, hidden) for shard in range(shards)]
    return layers
