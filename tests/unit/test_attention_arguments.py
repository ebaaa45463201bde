"""What group_query_attention refuses, and the shapes that it gives."""

import pytest
import torch

from attending import INPUTS, Call, make_call
from opweave import ArgumentError

ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"qk_output": 1}, "qk_output is 1, and opweave does not implement it"),
        ({"k_quant_type": "PER_TENSOR"}, "k_quant_type is 'PER_TENSOR', and opweave does not implement"),
        ({"q_norm_weight": ONE}, "q_norm_weight is given, and opweave does not implement"),
        ({"window": 3}, "window is 3, and GroupQueryAttention has no such attribute"),
        ({"kv_num_heads": 3}, "kv_num_heads is 3, which does not divide num_heads = 4"),
        ({"num_heads": 0}, "num_heads is 0, expected a whole number above 0"),
        ({"num_heads": 6}, "query is 128 wide, expected a multiple of 10"),
        ({"causal": 0, "local_window_size": 4}, "local_window_size is 4, expected -1 with causal = 0"),
        ({"scale": float("nan")}, "scale is nan, expected a finite number"),
        ({"do_rotary": 2}, "do_rotary is 2, expected 0 or 1"),
        ({"query": torch.ones(2, 128)}, r"query has shape \[2, 128\], expected \[B, S, width\]"),
        ({"query": torch.ones(2, 1, 64), "key": torch.ones(2, 1, 32)}, "value is missing"),
        ({"past_value": None}, "past_value is missing"),
        ({"past_key": torch.ones(2, 12, 2, 16)}, r"past_key has shape \[2, 12, 2, 16\], expected \[2, 2, capacity, 16"),
        ({"past_key": torch.ones(2, 2, 12, 16).half()}, "past_key is torch.float16 on cpu, expected torch.float32"),
        ({"seqlens_k": ONE.int()}, r"seqlens_k has shape \[1\], expected \[2\] or \[2, 1\]"),
        ({"total_sequence_length": 13}, "total_sequence_length is 13, and past_key has room for 12"),
        ({"total_sequence_length": 0}, "total_sequence_length is 0, expected a whole number of at least S = 1"),
        ({"total_sequence_length": ONE}, r"total_sequence_length is torch.float32 \[1\] on cpu, expected an int"),
        ({"sin_cache": None}, "sin_cache is missing"),
        ({"cos_cache": torch.ones(8, 8), "sin_cache": torch.ones(8, 8)}, "cos_cache has room for 8 positions"),
        ({"cos_cache": torch.ones(9, 16), "sin_cache": torch.ones(9, 16)}, "rotate 32 elements of a head of 16"),
        ({"attention_bias": torch.ones(2, 2, 1, 9)}, r"attention_bias has shape \[2, 2, 1, 9\]"),
        ({"attention_bias": torch.ones(1, 1, 1, 8)}, "attention_bias has room for 8 positions"),
        ({"head_sink": ONE}, "head_sink"),
        ({"position_ids": torch.ones(2, 3, dtype=torch.int64)}, "position_ids"),
    ],
)
def test_bad_input_is_named(changes, message):
    call = make_call([9, 4], 1, pairs=8)
    attributes = {name: value for name, value in changes.items() if name not in INPUTS}
    with pytest.raises(ArgumentError, match=message):
        Call(call.inputs | changes, call.attributes | attributes).run(share_buffer=True)


def test_shapes_on_meta_tensors_with_unimplemented_attributes_that_are_off():
    call = make_call([20], 7, capacity=13, qk_output=0, k_quant_type="NONE", qk_norm_epsilon=1e-6)
    assert [tuple(result.shape) for result in call.run("meta")] == [(1, 7, 64), (1, 2, 20, 16), (1, 2, 20, 16)]
