"""The ways of running one layer's attention that are compared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ..attention import attention, group_query_attention
from ..ops.attention import cached_attention

HEADS, GROUPS, SIZE = 32, 8, 128
Run = Callable[[], Tensor]


@dataclass(frozen=True)
class Layer:
    """The caches already hold the new tokens, for the peers that do not append."""

    qkv: Tensor
    queries: Tensor  # rotated, [B, S, H, D]
    keys: Tensor
    values: Tensor
    seqlens_k: Tensor
    cos: Tensor
    sin: Tensor

    @staticmethod
    def of_a_model(
        count: int, batch: int, tokens: int, total: int, dtype: torch.dtype, device: torch.device, size: int = SIZE
    ) -> list[Layer]:
        """They share the lengths and the rotary tables."""
        randn, layers = partial(torch.randn, dtype=dtype, device=device), []
        lengths, angles = torch.full((batch,), total - 1, dtype=torch.int32, device=device), 3 * randn(total, size // 2)
        tables = angles.cos(), angles.sin()
        cos, sin = (table[-tokens:, None].float() for table in tables)
        for _ in range(count):
            qkv, (keys, values) = randn(batch, tokens, HEADS + 2 * GROUPS, size), randn(2, batch, GROUPS, total, size)
            low, high = qkv[:, :, :-GROUPS].chunk(2, 3)
            rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], 3).to(dtype)
            keys[:, :, -tokens:] = rotated[:, :, HEADS:].transpose(1, 2)
            values[:, :, -tokens:] = qkv[:, :, -GROUPS:].transpose(1, 2)
            layers.append(Layer(qkv.flatten(2), rotated[:, :, :HEADS].contiguous(), keys, values, lengths, *tables))
        return layers

    def expected(self, window: int = -1) -> Tensor:
        """A window is for decode alone."""
        keys, values = (cache[:, :, -window:] if window > 0 else cache for cache in (self.keys, self.values))
        return _by_torch(self.queries, keys, values).flatten(2).float()


def _by_torch(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    is_prompt = queries.shape[1] > 1
    result = scaled_dot_product_attention(queries.transpose(1, 2), keys, values, is_causal=is_prompt, enable_gqa=True)
    return result.transpose(1, 2)


def ours(layer: Layer, window: int = -1) -> Run:
    return lambda: group_query_attention(
        layer.qkv, None, None, layer.keys, layer.values, layer.seqlens_k, layer.keys.shape[2], layer.cos, layer.sin,
        num_heads=HEADS, kv_num_heads=GROUPS, share_buffer=True, do_rotary=1, local_window_size=window,
    )[0]  # fmt: skip


def ours_alone(layer: Layer) -> Run:
    caches = layer.keys, layer.values, layer.seqlens_k
    return partial(cached_attention, layer.queries, None, None, *caches, positions=0, pairs=0, scale=SIZE**-0.5)


def ours_plain(layer: Layer) -> Run:
    keys, values = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
    return cast(Run, partial(attention, layer.queries, keys, values, causal=True))


def cudnn(layer: Layer) -> Run:
    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return _by_torch(layer.queries, layer.keys, layer.values)

    return run


def flash_3(library: Any, layer: Layer) -> Run:
    """vLLM's build, whose arguments are all positional. Those left as None or 0 are features that are off."""
    tensors = layer.queries, layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
    lengths = *[None] * 8, layer.seqlens_k + 1, *[None] * 11
    is_causal = layer.queries.shape[1] > 1
    options = layer.queries.shape[3] ** -0.5, is_causal, -1, -1, 0.0, True, None, 0, None, 0, None, 1, 0, None
    return lambda: library.fwd(*tensors, *lengths, *options)[0]


def load_onnxruntime() -> Callable[[torch.dtype], Callable[[Layer], Run]] | None:
    """Its CPU kernel for a dtype, on torch's number of threads, with rotary and a shared cache."""
    try:
        import onnx
        import onnxruntime
    except ImportError:
        return None

    def for_dtype(dtype: torch.dtype) -> Callable[[Layer], Run]:
        floats = {torch.float32: onnx.TensorProto.FLOAT, torch.float16: onnx.TensorProto.FLOAT16}[dtype]
        inputs, outputs = ["qkv", "", "", "keys", "values", "lengths", "total", "cos", "sin"], ["y", "k", "v"]
        node = onnx.helper.make_node(
            "GroupQueryAttention", inputs, outputs, domain="com.microsoft",
            num_heads=HEADS, kv_num_heads=GROUPS, do_rotary=1,
        )  # fmt: skip
        types = {name: onnx.TensorProto.INT32 if name in ("lengths", "total") else floats for name in inputs + outputs}
        declared = {name: onnx.helper.make_tensor_value_info(name, types[name], None) for name in types if name}
        graph = onnx.helper.make_graph([node], "g", [declared[n] for n in inputs if n], [declared[n] for n in outputs])
        opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("com.microsoft", 1)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads spin in our turn
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return partial(_bound, session, [name for name in inputs if name], outputs)

    return for_dtype


def _bound(session: Any, inputs: list[str], outputs: list[str], layer: Layer) -> Run:
    binding, result = session.io_binding(), torch.empty_like(layer.queries).flatten(2)
    total = torch.tensor([layer.keys.shape[2]], dtype=torch.int32)
    given = layer.qkv, layer.keys, layer.values, layer.seqlens_k, total, layer.cos, layer.sin
    for name, tensor in zip(inputs + outputs, (*given, result, layer.keys, layer.values)):
        bind = binding.bind_input if name in inputs else binding.bind_output
        bind(name, "cpu", 0, tensor.numpy().dtype, tensor.shape, tensor.data_ptr())

    def run(_kept: Tensor = total) -> Tensor:
        session.run_with_iobinding(binding)
        return result

    return run
