"""Shapes and dtypes are checked before any back end is opened, so meta tensors do."""

import pytest
import torch

from opweave import ArgumentError, lora


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def good():
    return {
        "y": meta(8, 96),
        "x": meta(8, 64),
        "a": meta(4, 32, 64),
        "b": meta(4, 96, 16),
        "plan": meta(8, dtype=torch.int32),
        "slices": (64, 32),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": meta(7, 64)}, r"x has shape \[7, 64\], whose axis 0 is 7, expected T = 8 \(from y\)"),
        ({"x": meta(8, 64, 1)}, r"x has shape \[8, 64, 1\], expected \[T, K\]"),
        ({"x": meta(8, 64, dtype=torch.float16)}, r"x has dtype torch.float16, expected torch.bfloat16 \(from y\)"),
        (
            {"y": meta(8, 96, dtype=torch.float64)},
            "y has dtype torch.float64, expected torch.bfloat16 or torch.float16",
        ),
        ({"x": torch.zeros(8, 64, dtype=torch.bfloat16)}, r"x is on cpu, expected meta \(from y\)"),
        ({"x": None}, "x is None, expected a tensor"),
        ({"a": meta(4, 16, 64)}, r"a has shape \[4, 16, 64\], whose axis 1 is 16, expected S \* R with S = 2"),
        ({"a": meta(4, 2, 32, 64)}, "a has shape .*or that with an axis of size 1 at 1"),
        ({"a": (meta(4, 8, 64), meta(4, 24, 64))}, r"a has parts of widths \(8, 24\), expected equal ones"),
        ({"a": (meta(4, 16, 64), 3)}, r"a\[1\] is 3, expected a tensor"),
        (
            {"b": (meta(4, 32, 16), meta(4, 64, 16))},
            r"b has parts of widths \(32, 64\), expected \(64, 32\) \(from slices\)",
        ),
        ({"b": meta(5, 96, 16)}, r"b has shape .* expected L = 4 \(from a\)"),
        ({"plan": meta(8)}, "plan has dtype torch.bfloat16, expected torch.int32 or torch.int64"),
        ({"plan": [0] * 8}, "plan is a list, expected a tensor"),
        ({"slices": (64, 30)}, r"slices is \(64, 30\), whose sum is 94, expected N = 96"),
        ({"slices": (128, -32)}, r"slices\[1\] is -32, expected 0 or more"),
        ({"slices": 96}, "slices is 96, expected a tuple"),
        ({"ranks": meta(4, 3, dtype=torch.int32)}, "slices is .*whose length is 2|ranks has shape"),
        ({"scales": 2.0}, "scales is 2.0, expected a tensor"),
    ],
)
def test_add_lora_names_the_argument(change, message):
    lora.add_lora(**good())
    with pytest.raises(ArgumentError, match=f"add_lora: (?:{message})"):
        lora.add_lora(**good() | change)


def test_requirements_name_their_arguments():
    slots = meta(8, dtype=torch.int64)
    with pytest.raises(ArgumentError, match=r"lora_a_weights and output_tensor must meet .*R = 16.*C = 8"):
        lora.bgmv_shrink(meta(8, 64), meta(4, 16, 64), meta(8, 8), slots)
    with pytest.raises(ArgumentError, match=r"slice_offset.*output_tensor must meet"):
        lora.bgmv_expand_slice(meta(8, 16), meta(4, 64, 16), meta(8, 96), slots, 40, 64)
    with pytest.raises(ArgumentError, match="slice_size is 32, expected N = 64"):
        lora.bgmv_expand_slice(meta(8, 16), meta(4, 64, 16), meta(8, 96), slots, 0, 32)
    with pytest.raises(ArgumentError, match="add_inputs is 'yes', expected a bool"):
        lora.bgmv_expand(meta(8, 16), meta(4, 64, 16), meta(8, 96), slots, "yes")
    with pytest.raises(ArgumentError, match="scaling is a tensor, expected a Python number"):
        lora.bgmv_shrink(meta(8, 64), meta(4, 16, 64), meta(8, 16), slots, meta(1))


def test_plans_must_fit_the_call():
    def plan(rows, slots=4, **options):
        return lora.route(meta(rows, dtype=torch.int32), slots, **options)

    lora.add_lora(**good() | {"plan": plan(5, padded=True)})
    for stale, message in (
        (plan(9, padded=True), "holds 9 rows"),
        (plan(5), "padded=True"),
        (plan(8, 3), "routed for 3 slots"),
    ):
        with pytest.raises(ArgumentError, match=f"plan .*{message}"):
            lora.add_lora(**good() | {"plan": stale})
    with pytest.raises(ArgumentError, match="indices has 9 rows, expected at most the capacity, 8"):
        plan(8).update(meta(9, dtype=torch.int32))
    with pytest.raises(ArgumentError, match="num_slots is -1"):
        plan(8, -1)


def test_output_shapes_come_from_the_spec():
    ints = [meta(size, dtype=torch.int32) for size in (2, 2, 4)]
    h = lora.sgemm_lora_a_fwd(meta(8, 64, dtype=torch.float16), meta(4, 48, 64), *ints, meta(4), 3)
    assert (h.shape, h.dtype, h.is_meta) == ((8, 48), torch.float16, True)


def test_sparse_tensors_are_refused():
    with pytest.raises(ArgumentError, match="inputs is sparse"):
        lora.bgmv_shrink(
            torch.eye(2).to_sparse(), torch.zeros(1, 2, 2), torch.zeros(2, 2), torch.zeros(2, dtype=torch.int32)
        )
