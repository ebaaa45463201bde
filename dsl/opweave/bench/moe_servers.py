"""A layer of experts as vLLM, SGLang and Humming run it. Their sorts are not timed, unless a way says so."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .lora_workload import MOST_DECODE_TOKENS
from .moe_peers import Sglang, Tiles, Vllm, in_blocks, tuned_tiles
from .moe_workload import ADAPTERS, RANK, Layer, Model, Step, Way, summed, swiglu
from .quant_workload import GROUP, HUMMING_CONFIGS, humming_layer

_NEAREST_TUNED_DEVICE = "NVIDIA_H200"  # vLLM has few tables for an H100
_UNQUANTIZED = (False,) * 5
# Humming reads a checkpoint's blocks into a scale for each group of each row.
_HUMMING_WEIGHTS = {name: weights for name, (weights, _) in HUMMING_CONFIGS.items()} | {
    "fp8": {"dtype": "float8e4m3", "group_size": GROUP}
}


def vllm_tiles(peer: Vllm, model: Model, tokens: int) -> list[Tiles]:
    """Its own choice, and its table's for an H200 if that differs."""
    shapes = (model.experts, 2 * model.inner, model.hidden), (model.experts, model.hidden, model.inner)
    own = peer.kernels.try_get_optimal_moe_config(*shapes, model.top, None, tokens)
    tuned = tuned_tiles(peer.tables, model.experts, model.inner, tokens, device=_NEAREST_TUNED_DEVICE)
    return [own] if tuned in (None, own) else [own, tuned]


def sglang_tiles(peer: Sglang, vllm_peer: Vllm | None, model: Model, tokens: int) -> Tiles:
    """Without a table it gets vLLM's tiles, since the kernel is the same and its own defaults are small."""
    if tuned := tuned_tiles(peer.tables, model.experts, model.inner, tokens):
        return tuned
    if vllm_peer:
        return {name: value for name, value in vllm_tiles(vllm_peer, model, tokens)[-1].items() if name != "SPLIT_K"}
    default: Tiles = peer.default_tiles(tokens, model.experts, model.inner, model.hidden, model.top, None, False)
    return default


def _bf16() -> Any:
    return importlib.import_module("triton.language").bfloat16


def vllm(peer: Vllm, layer: Layer, tiles: Tiles, *, has_lora: bool = False) -> Way:
    """The steps of its `TritonExperts`."""
    model, dtype = layer.model, _bf16()
    if has_lora:
        a, b = (tuple(part.contiguous() for part in whole.chunk(2, 2)) for whole in layer.pool[:2])
        down_pool = layer.pool[2:3], layer.pool[3:]

    def way(step: Step) -> Callable[[], Tensor]:
        tokens = len(step.x)
        order = peer.kernels._prepare_expert_assignment(step.ids, tiles, tokens, model.top, model.experts, None)
        punica = _punica(peer, model, step) if has_lora else None
        batch = {
            "w1": layer.gate_up, "w2": layer.down, "num_tokens": tokens, "top_k": model.top, "top_k_num": model.top,
            "max_loras": ADAPTERS, "adapter_enabled": step.ids.new_ones(ADAPTERS + 1),
            "fully_sharded": False, "use_tuned_config": False,
        }  # fmt: skip

        def product(x: Tensor, stack: Tensor, weights: Tensor | None, top: int) -> Tensor:
            y = x.new_empty(tokens, model.top, stack.shape[1])
            peer.kernels.invoke_fused_moe_triton_kernel(
                x, stack, y, None, None, weights, *order, weights is not None, top, tiles, dtype, *_UNQUANTIZED
            )
            return y

        @mock.patch.object(peer.package, "get_config", lambda: tiles)  # those of its LoRA kernels follow from these
        def run() -> Tensor:
            y = product(step.x, layer.gate_up, None, model.top)
            if punica:
                route = punica.add_lora_w13(
                    y,
                    step.x,
                    a,
                    b,
                    step.ids,
                    step.weights,
                    None,
                    local_num_experts=model.experts,
                    num_slices=2,
                    **batch,
                )
            y = product(hidden := swiglu(y), layer.down, step.weights, 1)
            if punica:
                punica.add_lora_w2(y, hidden, *down_pool, step.weights, *route, tp_rank=0, **batch)
            return summed(y)

        return run

    return way


def _punica(peer: Vllm, model: Model, step: Step) -> Any:
    punica = object.__new__(peer.punica)
    punica.lora_config = SimpleNamespace(specialize_active_lora=True)
    punica.token_mapping_meta = peer.metadata.make(ADAPTERS, len(step.x), step.x.device)
    punica.token_mapping_meta.prepare_tensors(step.slots)
    slots = punica.token_mapping_meta.token_lora_mapping

    @cache  # the first call is never the timed one
    def by_adapter(block: int) -> list[Tensor]:
        own_ids = (step.ids.where(step.slots[:, None] == slot, -1) for slot in range(ADAPTERS))
        return [torch.cat(parts) for parts in zip(*(in_blocks(ids, block, model.experts) for ids in own_ids))]

    def sort(ids: Tensor, _: int, block: int, *__: Any, naive_block_assignment: bool, **___: Any) -> tuple[Any, ...]:
        return (slots, None, ids.view(-1), None) if naive_block_assignment else (slots, *by_adapter(block))

    punica.moe_lora_align_block_size = sort
    return punica


def sglang(peer: Sglang, layer: Layer, tiles: Tiles, *, has_lora: bool = False, times_sorts: bool = False) -> Way:
    """Its runner under `--moe-runner-backend lora_triton`, with the plans and side streams that it has for this GPU."""
    model, workspace = layer.model, peer.runner.LoraWorkspace()
    sizes = {"num_local_experts": model.experts, "hidden_size": model.hidden}
    weights = peer.weights(w13_weight=layer.gate_up, w2_weight=layer.down, intermediate_size=model.inner, **sizes)

    def way(step: Step) -> Callable[[], Tensor]:
        provider, no_slots = peer.provider(weights), torch.zeros_like(step.slots)
        provider._configs[len(step.x)] = tiles, tiles
        if not times_sorts:
            order = in_blocks(step.ids, tiles["BLOCK_SIZE_M"], model.experts)
            rows = dict(zip(("sorted_token_ids", "expert_ids", "num_tokens_post_padded"), order)) | {
                "hidden_states": step.x, "top_k": model.top, "num_pairs": step.ids.numel(),
                "pair_to_row": torch.arange(step.ids.numel()).to(step.ids),
            }  # fmt: skip
            provider._sorted_rows = lambda *_: rows
        runner = peer.runner.MoeLoraRunner(
            providers=dict.fromkeys(("expert_major", "route_major"), provider),
            top_k=model.top, routed_scaling_factor=None, workspace=workspace,
        )  # fmt: skip
        runner.plans = peer.runner.resolve_plans(
            architecture=peer.runner.architecture_for_capability(torch.cuda.get_device_capability()[0]),
            is_shared_outer=False, physical_rank=RANK, activation=runner.activation, quant_family="bf16",
            vendor="triton", **sizes,
        )  # fmt: skip
        chosen = SimpleNamespace(topk_ids=step.ids, topk_weights=step.weights)
        dispatched = SimpleNamespace(hidden_states=step.x, topk_output=chosen)
        phase = {"is_prefill": len(step.x) > MOST_DECODE_TOKENS, "use_cuda_graph": True}
        if has_lora:
            pool = dict(zip(("gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b"), layer.pool))
            batch = peer.runner.MoeLoraBatch(**pool, token_lora_mapping=step.slots, **phase)

        def sort(ids: Tensor, block: int, experts: int, **_: Any) -> tuple[Tensor, Tensor, Tensor]:
            route = peer.routing.build_route(
                no_slots, group_ids=ids, groups_per_slot=experts, max_loras=1, block_size=block,
                workspace=workspace, tensor_prefix="base",
            )  # fmt: skip
            return route.sorted_pair_ids, route.block_bucket_ids, route.num_pairs_post_padded

        # Its two Triton sorts also take the sizes that it gives to C++.
        @mock.patch.object(peer.routing, "_LARGE_ROUTE_MIN_PAIRS", peer.routing._SMALL_ROUTE_MAX_PAIRS + 1)
        @mock.patch.object(peer.sorter, "moe_align_block_size", sort)
        def run() -> Tensor:
            combined = runner.run(dispatched, batch) if has_lora else runner.run_base_only(dispatched, **phase)
            y: Tensor = combined.hidden_states
            return y

        return run

    return way


def sglang_with_tma(peer: Sglang, layer: Layer, tiles: Tiles) -> Way:
    """As its layer without LoRA runs large batches: the first product leaves its rows sorted for the second."""
    model, dtype = layer.model, _bf16()

    def way(step: Step) -> Callable[[], Tensor]:
        order = in_blocks(step.ids, tiles["BLOCK_SIZE_M"], model.experts)

        def product(x: Tensor, stack: Tensor, *rows: int, is_down: bool) -> Tensor:
            y = x.new_empty(*rows, stack.shape[1])
            peer.kernels.invoke_fused_moe_kernel(
                x, stack, None, y, None, None, None, step.weights, step.ids, *order, is_down,
                1 if is_down else model.top, tiles, dtype, *_UNQUANTIZED,
                a_use_tma=is_down, b_use_tma=True, c_sorted=not is_down, filter_expert=False,
            )  # fmt: skip
            return y

        def run() -> Tensor:
            hidden = swiglu(product(step.x, layer.gate_up, len(order[0]), is_down=False))
            return summed(product(hidden, layer.down, *step.ids.shape, is_down=True))

        return run

    return way


def humming(layer_type: Any, layer: Layer, scheme: str) -> Way:
    """Its indexed products on bf16 rows, with the tiles that it picks, as vLLM calls them."""
    stacks = [humming_layer(layer_type, stack, _HUMMING_WEIGHTS[scheme], {}) for stack in (layer.gate_up, layer.down)]
    pick_tiles = importlib.import_module("humming.tune").get_heuristics_config

    def product(stack: Any, ids: Tensor, top: int) -> Callable[[Tensor], Tensor]:
        tiles = pick_tiles(stack.humming_config, shape_m=ids.numel(), gemm_type="indexed")
        pairs, keys, length = in_blocks(ids, tiles["block_shape"][0], layer.model.experts)
        return partial(
            stack, sorted_ids=pairs, expert_ids=keys, num_tokens_padded=length, top_k=top, valid_shape_m=ids.numel(),
            compute_config={"gemm_type": "indexed"}, tuning_config=tiles,
        )  # fmt: skip

    def way(step: Step) -> Callable[[], Tensor]:
        gate_up, down = product(stacks[0], step.ids, layer.model.top), product(stacks[1], step.ids, 1)
        return lambda: summed(down(swiglu(gate_up(step.x))).unflatten(0, step.ids.shape), step.weights)

    return way
