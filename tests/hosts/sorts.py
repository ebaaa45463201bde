"""Stands for the hosts' compiled sorts by expert, so that their own expert layers run.

A graph gets the result of the last eager call, so its time leaves these sorts out.
"""

from functools import wraps

from bare import HOST, ON_GPU

import torch

from opweave.bench.moe_peers import in_blocks


def _kept_for_graphs(sort):
    results = {}

    @wraps(sort)
    def kept(ids, block, *others):
        key = ids.data_ptr(), ids.shape, block
        if not (ON_GPU and torch.cuda.is_current_stream_capturing()):
            results.setdefault(key, []).append(sort(ids, block, *others))  # an earlier graph still reads its own
        return results[key][-1]

    return kept


_by_expert = _kept_for_graphs(in_blocks)


@_kept_for_graphs
def _by_slot_and_expert(ids, block, experts, slots, count):
    each = (in_blocks(ids.where(slots[: len(ids), None] == slot, -1), block, experts) for slot in range(count))
    return [torch.cat(parts) for parts in zip(*each)]


def _by_expert_alone(ids, block, experts, *_, **__):
    return _by_expert(ids, block, experts)


def stand_in():
    if HOST == "vllm":
        from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
        from vllm.model_executor.layers.fused_moe import fused_moe

        def with_slots(wrapper, ids, tokens, block, experts, count, *_, naive_block_assignment=False, **__):
            slots = wrapper.token_mapping_meta.token_lora_mapping[:tokens]
            if naive_block_assignment:
                return slots, None, ids.view(-1), None
            return slots, *_by_slot_and_expert(ids, block, experts, slots, count)

        fused_moe.moe_align_block_size, PunicaWrapperGPU.moe_lora_align_block_size = _by_expert_alone, with_slots
    else:
        from importlib import import_module

        from sglang.kernels.ops.lora.common import routing

        sorter = import_module("sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size")
        sorter.moe_align_block_size = _by_expert_alone
        routing._LARGE_ROUTE_MIN_PAIRS = routing._SMALL_ROUTE_MAX_PAIRS + 1  # its Triton sorts by slot, which do count
