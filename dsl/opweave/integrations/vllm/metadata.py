"""Keeps a wrapper's metadata up to date without waiting for the GPU.

vLLM sorts each new batch on the GPU and reads the result back, so it cannot prepare a step while the last one runs.
Here the same code runs on a copy of the wrapper on the CPU, whose tensors are then uploaded.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU


def updater_of(wrapper: Any) -> Callable[..., None]:
    """What to call for its `update_metadata`. Other platforms' wrappers keep their own."""
    own: Callable[..., None] = wrapper.update_metadata
    return _OnTheCpu(wrapper).update if type(wrapper) is PunicaWrapperGPU else own


class _OnTheCpu:
    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._uploads = wrapper, list[tuple[Tensor, Tensor]]()
        # The copy is shallow, so both have the same list of lengths.
        self._copy = self._copied(wrapper, list(vars(wrapper)))
        self._copy.device, self._copy._update_base_metadata = torch.device("cpu"), self._convert_each_adapter_once
        for name in ("token_mapping_meta", "prompt_mapping_meta"):
            meta = getattr(wrapper, name)
            setattr(self._copy, name, self._copied(meta, [field.name for field in fields(meta)]))

    def _copied(self, owner: Any, names: list[str]) -> Any:
        copied = copy.copy(owner)
        for name in names:
            if isinstance(tensor := getattr(owner, name), Tensor):
                setattr(copied, name, source := tensor.to("cpu", copy=True))
                self._uploads.append((tensor, source))
        return copied

    def _convert_each_adapter_once(self, mapping: Any, *arguments: Any) -> None:
        """vLLM looks up each token's slot in a Python loop, which takes milliseconds for a prefill."""
        twin, count = self._copy, len(mapping.index_mapping)
        adapters, of_tokens = np.unique(np.fromiter(mapping.index_mapping, np.int64, count), return_inverse=True)
        PunicaWrapperGPU._update_base_metadata(twin, replace(mapping, index_mapping=adapters.tolist()), *arguments)
        for at, indices in ((0, twin._token_lora_indices), (3, twin._embeddings_indices)):
            indices[:count], twin.indices_len[at] = indices.index_select(0, torch.from_numpy(of_tokens)), count

    def update(self, *arguments: Any, **keywords: Any) -> None:
        self._copy.update_metadata(*arguments, **keywords)
        self._wrapper.is_prefill = self._copy.is_prefill
        for tensor, source in self._uploads:
            # Fresh pinned memory, since the next update may come before this copy has run.
            tensor.copy_(source.pin_memory() if tensor.is_cuda else source, non_blocking=True)
