"""lora_linear against an oracle that shares nothing with its spec, on data where results are exact."""

import pytest
import torch

import opweave
from helpers import assert_exact, every_option, indices, integers, linear_inputs, lora_linear_oracle
from opweave import lora
from opweave.runtime.op import overriding
from opweave.schedules.choices import Choice


def test_plain(scheduled):
    x, weight, a, b, slots = linear_inputs(scheduled, 19)
    y = lora.lora_linear(x, weight, a, b, lora.route(slots, 4), slices=(72, 56))
    assert_exact(y, lora_linear_oracle(x, weight, a, b, slots, (72, 56)))


def test_every_option(scheduled):
    slices = (37, 0, 27)
    x, weight, a, b, slots = linear_inputs(scheduled, 35, width=72, slices=slices)
    options = every_option(scheduled, slices)
    expected = lora_linear_oracle(x, weight, a, b, slots, slices, **options)
    for slot, own in enumerate(options["ranks"].tolist()):
        for rank, a_part, b_part in zip(own, a[slot].split(16), b[slot].split(slices)):
            a_part[rank:] = b_part[:, rank:] = torch.nan
    assert_exact(lora.lora_linear(x, weight, a, b, slots, slices=slices, **options), expected)


@pytest.mark.parametrize("option", ["bias", "lora_bias", "column_scales"])
def test_the_body_for_a_library(device, option):
    x, weight, a, b, slots = linear_inputs(device, 40)
    options = {
        name: value for name, value in every_option(device, (72, 56)).items() if name in (option, "bias", "ranks")
    }
    with overriding(choice=Choice(body=1)):
        y = lora.lora_linear(x, weight, a, b, slots, slices=(72, 56), **options)
    assert_exact(y, lora_linear_oracle(x, weight, a, b, slots, (72, 56), **options))


@pytest.mark.parametrize("tokens", [0, 1, 8, 9, 33, 100, 256, 700, 1500, 4500])
def test_every_token_bucket(device, tokens):
    x, weight, a, b, slots = linear_inputs(device, tokens, width=520, slices=(264, 128))
    y = lora.lora_linear(x, weight, a, b, lora.route(slots, 4), slices=(264, 128))
    assert_exact(y, lora_linear_oracle(x, weight, a, b, slots, (264, 128)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_vllms_tuples_and_a_transposed_weight(device, dtype):
    x, weight, a, b, slots = linear_inputs(device, 70, dtype=dtype)
    parts = (
        [part.unsqueeze(1).clone() for part in a.split(16, 1)],
        [part.mT.contiguous().mT for part in b.split((72, 56), 1)],
    )
    y = lora.lora_linear(x, weight.T.contiguous().T, *parts, lora.route(slots, 4))
    assert_exact(y, lora_linear_oracle(x, weight, a, b, slots, (72, 56)))


def test_one_adapters_nan_reaches_no_other_row(any_form):
    x, weight, a, b, _ = linear_inputs(any_form, 19)
    slots = indices([0, 3, -1, 1] * 4 + [3, 0, 2], any_form)
    y = lora.lora_linear(x, weight, a, b, lora.route(slots, 4), slices=(72, 56))
    assert y[slots == 3].isnan().all()
    assert_exact(y, lora_linear_oracle(x, weight, a, b, slots, (72, 56)))


def test_rows_past_a_padded_plan_get_the_base_product(device):
    x, weight, a, b, slots = linear_inputs(device, 100)
    y = lora.lora_linear(x, weight, a, b, lora.route(slots[:61], 4, 128, padded=True), slices=(72, 56))
    slots[61:] = -1
    assert_exact(y, lora_linear_oracle(x, weight, a, b, slots, (72, 56)))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("weight", (128, 201), "weight has shape"),
        ("bias", (127,), "bias has shape"),
        ("column_scales", (128,), "column_scales has shape"),
        ("lora_bias", (3, 128), "lora_bias has shape"),
    ],
)
def test_a_wrong_shape_is_named(name, shape, message):
    x, weight, a, b, slots = linear_inputs("cpu", 4)
    arguments = {"weight": weight, "a": a, "b": b, "plan": slots, name: integers(*shape)}
    with pytest.raises(opweave.ArgumentError, match=message):
        lora.lora_linear(x, **arguments, slices=(72, 56))


def test_under_torch_compile(device):
    x, weight, a, b, slots = linear_inputs(device, 19)
    plan, bias = lora.route(slots, 4), integers(128, device=device)
    compiled = torch.compile(
        lambda x: -lora.lora_linear(x, weight, a, b, plan, slices=(72, 56), bias=bias),
        fullgraph=True,
        backend="aot_eager",
    )
    assert_exact(-compiled(x), lora_linear_oracle(x, weight, a, b, slots, (72, 56), bias=bias))


@pytest.mark.parametrize("tokens", [8, 128, 2048])
@pytest.mark.parametrize("body", [0, 1])
def test_no_temporary_is_the_size_of_the_output(cuda, tokens, body):
    x, weight, a, b, slots = linear_inputs(cuda, tokens, width=256, slices=(8192,))
    plan = lora.route(slots, 4)
    with overriding(choice=Choice(body)):
        lora.lora_linear(x, weight, a, b, plan)  # cuBLAS keeps a workspace from its first call
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        y = lora.lora_linear(x, weight, a, b, plan)
    assert torch.cuda.max_memory_allocated() - before < 1.05 * y.nbytes
