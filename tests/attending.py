"""Calls of GroupQueryAttention, and two oracles that share no code with the specs: float64 loops and onnxruntime."""

from dataclasses import dataclass, field

import onnx
import onnxruntime
import torch

from opweave.attention import group_query_attention

INPUTS = (
    "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length",
    "cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink",
)  # fmt: skip
OUTPUTS = ("output", "present_key", "present_value")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class Call:
    inputs: dict
    attributes: dict = field(default_factory=dict)

    def arguments(self, device="cpu"):
        """Copies, so that the caches here stay as they were."""
        return [
            value.to(device, copy=True) if torch.is_tensor(value) and "total" not in name else value
            for name, value in zip(INPUTS, map(self.inputs.get, INPUTS))
        ]

    def run(self, device="cpu", **keywords):
        return group_query_attention(*self.arguments(device), **self.attributes, **keywords)


def make_call(
    lengths, tokens, *, heads=4, groups=2, size=16, capacity=None, dtype=torch.float32, packed=True, pairs=0,
    has_positions=False, bias=None, has_sink=False, **attributes,
):  # fmt: skip
    """`lengths` count the new tokens. Cache rows that are not in use hold NaN. `bias` gives its first two sizes."""

    def randn(*shape):
        return torch.randn(shape).to(dtype)

    batch, total = len(lengths), max(*lengths, tokens)
    qkv = randn(batch, tokens, (heads + 2 * groups) * size)
    inputs = dict(zip(INPUTS, [qkv] if packed else qkv.split([heads * size, groups * size, groups * size], 2)))
    for name in ("past_key", "past_value"):
        inputs[name] = randn(batch, groups, total + 3 if capacity is None else capacity, size)
        for rows, length in zip(inputs[name], lengths):
            rows[:, max(0, length - tokens) :] = torch.nan
    inputs |= {"seqlens_k": torch.tensor(lengths, dtype=torch.int32) - 1, "total_sequence_length": total}
    if pairs:
        angles = torch.rand(max(total + 20, capacity or 0), pairs) * 7
        inputs |= {"cos_cache": angles.cos().to(dtype), "sin_cache": angles.sin().to(dtype)}
        attributes["do_rotary"] = 1
    if has_positions:
        inputs["position_ids"] = torch.randint(20, (batch, tokens))
    if bias:
        inputs["attention_bias"] = randn(*bias, tokens, total)
    if has_sink:
        inputs["head_sink"] = randn(heads)
    return Call(inputs, {"num_heads": heads, "kv_num_heads": groups, **attributes})


def _rotated(x, call, positions):
    """x is [S, heads, D]."""
    cos, sin = (call.inputs[name].double()[positions, None] for name in ("cos_cache", "sin_cache"))
    pairs, x = cos.shape[-1], x.clone()
    is_interleaved = call.attributes.get("rotary_interleaved")
    a, b = (x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]) if is_interleaved else x.split(pairs, -1)[:2]
    turned = torch.complex(a, b) * torch.complex(cos, sin)
    a.copy_(turned.real), b.copy_(turned.imag)
    return x


def oracle(call, share_buffer=False):
    given, options = call.inputs, call.attributes
    heads, groups, total = options["num_heads"], options["kv_num_heads"], given["total_sequence_length"]
    qkv = torch.cat([given[name] for name in INPUTS[:3] if given.get(name) is not None], 2).double()
    batch, tokens, size = *qkv.shape[:2], qkv.shape[2] // (heads + 2 * groups)
    pasts = [given.get(name, torch.zeros(batch, groups, 0, size)) for name in ("past_key", "past_value")]
    shape = batch, groups, max(pasts[0].shape[2], total), size
    presents = [past.double().clone() if share_buffer else qkv.new_zeros(shape) for past in pasts]
    output = qkv.new_zeros(batch, tokens, heads, size)
    for b, length in enumerate((given["seqlens_k"].flatten() + 1).tolist()):
        before = 0 if tokens == total else max(0, length - tokens)
        q, k, v = qkv[b].view(tokens, heads + 2 * groups, size).split([heads, groups, groups], 1)
        if options.get("do_rotary"):
            positions = before + torch.arange(tokens)
            if (ids := given.get("position_ids")) is not None:
                positions = ids[0, 0] + positions if tokens == total else ids[b]
            q, k = _rotated(q, call, positions), _rotated(k, call, positions)
        for present, past, new in zip(presents, pasts, (k, v)):
            present[b, :, :before] = past[b, :, :before]
            present[b, :, before : before + tokens] = new.transpose(0, 1)
        keys, values = (present[b, :, :length].repeat_interleave(heads // groups, 0) for present in presents)
        scores = torch.einsum("shd,hjd->hsj", q, keys) * (options.get("scale") or size**-0.5)
        if (cap := options.get("softcap", 0)) > 0:
            scores = cap * (scores / cap).tanh()
        if (bias := given.get("attention_bias")) is not None:
            scores += bias[b % len(bias), :, :, :length]
        ends = (before + 1 + torch.arange(tokens)).clamp(0 if options.get("causal", 1) else length, length)[:, None]
        window, j = options.get("local_window_size", -1), torch.arange(length)
        scores.masked_fill_((j >= ends) | ((j < ends - window) & (window >= 0)), -torch.inf)
        sinks = given.get("head_sink", torch.full((heads,), 0.0 if options.get("smooth_softmax") == 1 else -torch.inf))
        scores = torch.cat([scores, sinks.double().view(heads, 1, 1).expand(-1, tokens, 1)], 2)
        weights = scores.softmax(2).where(~scores.isneginf().all(2, keepdim=True), 0)
        output[b] = torch.einsum("hsj,hjd->shd", weights[..., :-1], values)
    return output.flatten(2), *presents


def feeds(call):
    return {
        name: value.numpy() if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.int32).numpy()
        for name, value in call.inputs.items()
    }


def model_of(nodes, arrays, outputs, initializers=()):
    """Its inputs have the types and shapes of `arrays`."""
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    element = inputs[0].type.tensor_type.elem_type
    results = [onnx.helper.make_tensor_value_info(name, element, None) for name in outputs]
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph(nodes, "graph", inputs, results, initializers)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def node_of(call, **sources):
    """`sources` names inputs that other nodes give."""
    names = [sources.get(name, name if name in call.inputs else "") for name in INPUTS]
    while not names[-1]:
        names.pop()
    return onnx.helper.make_node(
        "GroupQueryAttention", names, OUTPUTS, "gqa", domain="com.microsoft", **call.attributes
    )


def in_onnxruntime(model, arrays):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(array) for array in session.run(None, arrays)]


def assert_agree(got, expected):
    for name, one, other in zip(OUTPUTS, got, expected):
        tolerance = TOLERANCES[one.dtype]
        torch.testing.assert_close(
            one.cpu().double(), other.cpu().double(), rtol=tolerance, atol=tolerance, equal_nan=True,
            msg=lambda text: f"{name}: {text}",
        )  # fmt: skip
