"""`triton_v2` with our kernels in its linear and expert layers. Importing this hooks SGLang's LoRA manager."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from itertools import chain, pairwise
from typing import Any

import torch
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.lora import layers
from sglang.srt.lora.backend.triton_v2_backend import TritonV2LoRABackend
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from ...runtime.routing import route
from ..serving.batch import Batch
from ..serving.projection import Pool, Projection, can_fuse, make_rank_major
from ..serving.start import compile_ahead
from ..serving.variants import Layer, Whole
from . import experts

_LINEAR = (layers.ColumnParallelLinearWithLoRA, layers.RowParallelLinearWithLoRA, layers.ReplicatedLinearWithLoRA)
# With MLA, the host's own kernels also read this layer's B. It has one slice, so the layout of A is the same to them.
_HOSTS_OWN = "kv_b_proj"
_logger = logging.getLogger("sglang.opweave")


class OpweaveLoRABackend(TritonV2LoRABackend):  # type: ignore[misc]
    """It keeps the `name` of its base class, by which the experts' runners know it."""

    uses_max_rank_spaced_lora_layout = True

    def __init__(self, max_device_loras: int, device: torch.device, **keywords: Any) -> None:
        super().__init__(max_device_loras, device, **keywords)
        self._batch = Batch(is_invariant=bool(get_exec().deterministic.enable_deterministic_inference))
        # The host packs its own into one buffer, where their alignment, and so the variant, follows the slot count.
        self._ranks = torch.zeros(max_device_loras, dtype=torch.int32, device=device)
        self._scales = torch.zeros(max_device_loras, dtype=torch.float32, device=device)
        experts.serve_with(self.lora_workspace)

    def adopt(self, blocks: Iterable[Mapping[str, Any]]) -> None:
        """Once the layers have their pools."""
        found: list[Layer] = []
        for name, layer in chain.from_iterable(block.items() for block in blocks):
            if isinstance(layer, _LINEAR) and layer.set_lora and not name.endswith(_HOSTS_OWN):
                found.append(self._take_over(layer))
            elif isinstance(layer, layers.FusedMoEWithLoRA) and layer.set_lora:
                found.append(experts.take_over(layer, self._batch, self._ranks))
        _logger.info(
            compile_ahead(found, self._ranks.device, len(self._ranks), self._batch.is_invariant, most_rows=None)
        )

    def _take_over(self, layer: Any) -> Whole:
        base, a, b = layer.base_layer, layer.lora_a, layer.lora_b
        slices = tuple(end - start for start, end in pairwise(layer.lora_offsets))
        make_rank_major(b)
        is_fused = any(type(layer).forward is plain.forward for plain in _LINEAR) and can_fuse(
            base, UnquantizedLinearMethod, self._batch, b, (sum(slices), a.shape[2])
        )
        is_fused &= not getattr(base, "use_intel_amx_backend", False)  # packed under the same shape
        layer.opweave_projection = Projection(
            base, Pool(a, b, slices, self._ranks, self._scales), self._batch, is_fused
        )
        is_later_row_shard = isinstance(layer, layers.RowParallelLinearWithLoRA) and (
            layers.get_group_rank_size(base.tp_group)[0] > 0
        )
        layer.opweave_has_bias = base.bias is not None and not base.skip_bias_add and not is_later_row_shard
        return Whole("sglang", a.dtype, a.shape[2], slices, b.shape[2], is_fused, is_fused and layer.opweave_has_bias)

    def prepare_lora_batch(self, *arguments: Any, **keywords: Any) -> None:
        super().prepare_lora_batch(*arguments, **keywords)
        info = self.batch_info
        # Each family of graphs has its own info, which is refilled in place. The plan lives as long as it does.
        if hasattr(info, "opweave_plan"):
            info.opweave_plan.update(info.token_slots[: info.num_tokens])
        else:
            slots = info.token_slots
            info.opweave_plan = route(slots[: info.num_tokens], self.max_device_loras, capacity=len(slots))
        self._batch.follow(info.opweave_plan)
        self._ranks.copy_(info.lora_ranks)
        self._scales.copy_(info.scalings)

    def forward_with_base(
        self,
        layer: Any,
        x: Tensor,
        base_fn: Callable[[], Tensor],
        *arguments: Any,
        all_reduce: Callable[[Tensor], Tensor] | None = None,
        **keywords: Any,
    ) -> Tensor:
        projection: Projection | None = getattr(layer, "opweave_projection", None)
        if projection is None:
            hosts: Tensor = super().forward_with_base(layer, x, base_fn, *arguments, all_reduce=all_reduce, **keywords)
            return hosts
        if projection.is_fused:
            y = projection.linear(x, layer.base_layer.bias if layer.opweave_has_bias else None)
        else:
            projection.add(y := base_fn(), x)
        return all_reduce(y) if all_reduce else y


_give_pools = LoRAManager.update_lora_info


@wraps(_give_pools)
def _give_pools_and_adopt(manager: Any) -> None:
    _give_pools(manager)
    if isinstance(manager.lora_backend, OpweaveLoRABackend):
        manager.lora_backend.adopt(manager.lora_modules)


LoRAManager.update_lora_info = _give_pools_and_adopt
