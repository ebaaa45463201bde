"""The layers that a host makes for a model, from the model's config.json alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...errors import ArgumentError
from ...tune.model_config import read_config
from ...tune.projections import projections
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
    # vLLM often gives one slice to a layer that the checkpoint holds whole, such as Phi-3's qkv_proj.
    shapes = dict.fromkeys(
        (one.width, slices, one.split)
        for one in projections(fields, shards)
        for slices in (one.slices, one.layers if host == "vllm" and len(one.layers) == 1 else one.slices)
    )
    layers: list[Layer] = []
    for width, slices, split in shapes:
        if not fully_sharded or shards == 1 or split == "none":  # with one shard, vLLM keeps gate_up whole
            layers += [Whole(host, dtype, width, slices, rank, *form) for form in _FORMS]
        if fully_sharded and split == "columns":
            layers.append(Sharded(dtype, width, slices, rank, rank // shards, 0, sum(slices)))
        if fully_sharded and split == "rows":
            own = fields.share("hidden_size", hidden := sum(slices), shards)
            layers += [Sharded(dtype, width, (own,), rank, rank, shard * own, hidden) for shard in range(shards)]
    return layers
