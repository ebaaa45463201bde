"""group_query_attention against float64 loops and onnxruntime's CPU kernel."""

import random

import pytest
import torch

import opweave
from attending import INPUTS, Call, assert_agree, feeds, in_onnxruntime, make_call, model_of, node_of, oracle
from helpers import assert_exact, indices
from opweave.attention import group_query_attention

BF16 = {"dtype": torch.bfloat16}


def drawn_options(seed):
    """Within what onnxruntime takes. Among any 8 seeds in a row, each option is both on and off."""
    draw = random.Random(seed)
    groups, size = draw.choice([1, 2, 3]), draw.choice([16, 32, 48, 80])
    heads = groups * draw.choice([1, 2, 3, 7])
    options = {"heads": heads, "groups": groups, "size": size, "packed": bool(seed & 1), "has_sink": seed % 4 == 1}
    options |= {"dtype": torch.float16 if seed % 4 == 3 else torch.float32, "smooth_softmax": draw.choice([-1, 0, 1])}
    options |= {"scale": draw.choice([0.0, 0.3, -0.2]), "softcap": 1.5 * (seed % 3 == 1)}
    if seed % 4:
        options |= {"pairs": draw.choice([8, size // 2]), "rotary_interleaved": seed >> 1 & 1}
        options |= {"has_positions": bool(seed & 4)}
    if seed % 3 == 2:
        options["bias"] = 1, draw.choice([1, heads])
    return options | ({"causal": 0} if seed % 8 == 4 else {"local_window_size": draw.choice([-1, 1, 5, 40])})


@pytest.mark.parametrize("seed", [*range(1, 6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 25))])
def test_fuzzed_attributes_in_all_three_phases(device, seed):
    options = drawn_options(seed)
    for lengths, tokens in (([11, 4, 1], 11), ([75], 11), ([1, 70, 33], 1)):
        call = make_call(lengths, tokens, **options)
        got = call.run(device)
        assert_agree(got, oracle(call))
        arrays = feeds(call)
        theirs = in_onnxruntime(model_of([node_of(call)], arrays, node_of(call).output), arrays)
        for row, length in enumerate(lengths):  # its padded rows are not defined
            assert_agree(
                *(
                    [out[row, :length], key[row, :, :length], value[row, :, :length]]
                    for out, key, value in (got, theirs)
                )
            )
        assert_agree(call.run(device, share_buffer=True), oracle(call, share_buffer=True))


@pytest.mark.parametrize(("size", "heads", "dtype"), [(8, 2, "bfloat16"), (72, 10, "float16"), (256, 34, "bfloat16")])
def test_head_sizes_and_groups(device, size, heads, dtype):
    for lengths, tokens in (([300, 2], 1), ([190, 150], 150)):
        call = make_call(lengths, tokens, heads=heads, size=size, dtype=getattr(torch, dtype), pairs=size // 4)
        assert_agree(call.run(device, share_buffer=True), oracle(call, share_buffer=True))


@pytest.mark.parametrize("options", [{"local_window_size": 37, "scale": -0.3}, {"has_sink": True, "bias": (1, 4)}])
def test_keys_in_several_parts(any_form, options):
    call = make_call([2300 if any_form == "cuda" or "bias" in options else 150], 1, groups=1, pairs=8, **options)
    assert_agree(call.run(any_form, share_buffer=True), oracle(call, share_buffer=True))


def test_a_long_sequence_beside_short_ones(cuda):
    call = make_call([9000, *range(1, 300)], 1, **BF16, pairs=8)
    assert_agree(call.run(cuda, share_buffer=True), oracle(call, share_buffer=True))


def plain(values, device, past=None, **attributes):
    """With q = 0 and one head of 16, each output is a mean of values."""
    value = torch.tensor(values).view(1, -1, 1).expand(-1, -1, 16)
    inputs = {"query": torch.zeros_like(value), "key": torch.ones_like(value), "value": value}
    total = len(values) + (past is not None)
    if past is not None:
        inputs["past_key"] = inputs["past_value"] = torch.tensor(past).view(1, 1, -1, 1).expand(-1, -1, -1, 16)
    inputs |= {"seqlens_k": indices([total - 1]), "total_sequence_length": torch.tensor(total)}
    inputs |= {name: attributes.pop(name) for name in INPUTS if name in attributes}
    call = Call(inputs, {"num_heads": 1, "kv_num_heads": 1, **attributes})
    return call.run(device, share_buffer=past is not None)[0][0, :, 0].tolist()


def test_a_window(any_form):
    assert plain([0.0, 1, 2, 3], any_form, local_window_size=2) == [0, 0.5, 1.5, 2.5]
    assert plain([0.0, 1, 2, 3], any_form, local_window_size=0) == [0, 0, 0, 0]


def test_a_dirty_cache(any_form):
    assert plain([3.0], any_form, past=[1.0, *[torch.nan] * 3]) == [2]


def test_masks_in_a_bias(device):
    lowest = torch.finfo(torch.float32).min
    bias = torch.tensor([[-torch.inf] * 3, [lowest] * 3, [0, lowest, -torch.inf]]).view(1, 1, 3, 3)
    assert plain([1.0, 2, 4], device, attention_bias=bias) == [0, 1.5, 1]


def test_a_padded_prompt(any_form):
    call = make_call([6, 3], 6, pairs=8)
    call.inputs["query"][1, 3:] = torch.nan
    alone = {name: call.inputs[name][1:] for name in ("past_key", "past_value", "seqlens_k")}
    alone |= {"query": call.inputs["query"][1:, :3], "total_sequence_length": 3}
    assert_agree([call.run(any_form)[0][1, :3]], [Call(call.inputs | alone, call.attributes).run(any_form)[0][0]])


def test_no_tokens_and_no_sequences(device):
    call = make_call([5], 0, pairs=8)
    assert_agree(call.run(device, share_buffer=True)[1:], (call.inputs["past_key"], call.inputs["past_value"]))
    call = make_call([5], 1, pairs=8)
    empty = {name: call.inputs[name][:0] for name in ("query", "past_key", "past_value", "seqlens_k")}
    assert Call(call.inputs | empty, call.attributes).run(device)[0].shape == (0, 1, 64)


def test_a_shared_cache_with_its_heads_last_and_more_room_than_the_tables(device):
    call = make_call([9, 30], 1, capacity=70, pairs=8)
    expected, inputs = oracle(call, share_buffer=True), {**call.inputs}
    inputs |= {name: inputs[name].transpose(1, 2).contiguous().transpose(1, 2) for name in ("past_key", "past_value")}
    inputs |= {name: inputs[name][:30] for name in ("cos_cache", "sin_cache")}
    given = Call(inputs).arguments(device)
    got = group_query_attention(*given, **call.attributes, share_buffer=True)
    assert got[1] is given[3] and got[2] is given[4]
    assert_agree(got, expected)


def guarded_call(device, lengths):
    """Its caches lie inside a buffer of sevens."""
    call = make_call([4, 8], 1, capacity=8, pairs=8)
    given = call.arguments(device)
    buffer = torch.full((2, 4, 2, 24, 16), 7.0, device=device)
    given[3:6] = *buffer[:, 1:3, :, 8:16].copy_(torch.stack(given[3:5])), indices(lengths, device) - 1
    return call, buffer, lambda: group_query_attention(*given, **call.attributes, share_buffer=True)


@pytest.mark.parametrize("length", [9, 0, 2**31 - 1, -5])
def test_a_length_outside_the_cache(device, length):
    call, buffer, run = guarded_call(device, [4, length])
    expected = buffer.clone()
    if device == "cpu":
        with pytest.raises(opweave.BadValueError, match="seqlens_k"):
            run()
    else:
        assert_agree([run()[0][0]], [oracle(call)[0][0]])
        expected[:, 1, :, 11] = buffer[:, 1, :, 11]
    assert_exact(buffer, expected)


def test_a_rows_bits_under_batch_invariant(device):
    call = make_call([1500, 1500], 40, **BF16, local_window_size=1100)
    with opweave.batch_invariant():
        whole, key, value = call.run(device)
        last = {"query": call.inputs["query"][:1, -1:], "past_key": key[:1], "past_value": value[:1]}
        alone = Call(call.inputs | last | {"seqlens_k": indices([1499])}, call.attributes).run(device)[0]
    assert torch.equal(alone, whole[:1, -1:])


@pytest.mark.parametrize("share_buffer", [False, True])
def test_under_torch_compile(device, share_buffer):
    compiled = torch.compile(group_query_attention, fullgraph=True, backend="aot_eager")
    for lengths in ([9, 30], [5, 12]):
        call = make_call(lengths, 1, pairs=8)
        given = call.arguments(device)
        assert_agree(compiled(*given, **call.attributes, share_buffer=share_buffer), oracle(call, share_buffer))


def test_one_captured_graph_from_one_token_to_the_caches_capacity(cuda):
    capacity, starts = 700, torch.tensor([0, 5])
    whole = make_call([capacity] * 2, capacity, capacity=capacity, heads=8, size=64, pairs=32, **BF16)
    expected, keys, values = oracle(whole)
    qkv, cos, sin = (whole.inputs[name].to(cuda) for name in ("query", "cos_cache", "sin_cache"))
    caches, token, seqlens_k = qkv.new_empty(2, 2, 2, capacity, 64), qkv[:, :1].clone(), indices([0, 0], cuda)

    def step():
        arguments = token, None, None, *caches, seqlens_k, capacity, cos, sin
        return group_query_attention(*arguments, **whole.attributes, share_buffer=True)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = step()
    caches.fill_(torch.nan)
    got = torch.empty_like(expected, dtype=qkv.dtype, device=cuda)
    for turn in range(capacity + 5):  # the second sequence starts later
        at = (turn - starts).clamp(0, capacity - 1)
        seqlens_k.copy_(at), token.copy_(qkv[[0, 1], at][:, None])
        graph.replay()
        got[[0, 1], at] = output[:, 0]
    assert_agree((got, *caches), (expected, keys, values))


@pytest.mark.parametrize(("tokens", "total"), [(1, 32768), (4096, 4096)])
def test_no_scores_no_repeated_heads_and_no_copy_of_the_cache(cuda, tokens, total):
    call = make_call([total], tokens, heads=32, groups=8, size=128, pairs=64, **BF16)
    given = call.arguments(cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = group_query_attention(*given, **call.attributes, share_buffer=True)[0]
    assert torch.cuda.max_memory_allocated() - before <= 2 * output.nbytes + 2**21  # with the rotated queries
