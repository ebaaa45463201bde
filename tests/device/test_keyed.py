"""Products by key on warpgroups: gathered rows, twins, side sums through the ring, and narrow types."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact
from opweave import moe, quant
from products import named
from routed import SHARES, keyed, keyed_with, routed, routed_inputs, routed_oracle, skewed_ids

# Between them: twins as panels and as warpgroups, staged results, strips, multicast, and a split depth.
CONFIGS = [
    keyed(144, 2, 2, 64, 3, stack=2),
    keyed(144, 2, 2, 64, 4, stack=2),
    keyed(64, 2, 1, 128, 3),
    keyed(32, 2, 2, 64, 3),
    keyed(16, 2, 1, 64, 5, 2),
]


def assert_routed(given):
    wanted = routed_oracle(*given)
    routed(*given)
    assert_exact(given[0], wanted)


@pytest.mark.parametrize("config", CONFIGS, ids=named)
@pytest.mark.parametrize(("is_gated", "rank"), [(False, 0), (True, 0), (False, 40), (True, 16)])
def test_each_config(few_processors, config, is_gated, rank):
    given = routed_inputs(few_processors, is_gated=is_gated, rank=rank)
    with keyed_with(routed, given, config):
        assert_routed(given)


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (keyed(16, 1, 1, 256, 4), {"tokens": 13, "rank": 8}),
        (keyed(16, 2, 1, 64, 4, 4), {"tokens": 1, "rank": 64, "is_gated": True}),
        (keyed(128, 1, 2, 64, 4), {"rank": 12}),
        (keyed(144, 2, 1, 64, 4), {"dtype": torch.float32, "depth": 72}),
    ],
    ids=["no sort", "one token", "unaligned side", "f32 results"],
)
def test_unusual_calls(few_processors, config, changes):
    given = routed_inputs(few_processors, **changes)
    with keyed_with(routed, given, config):
        assert_routed(given)


@pytest.mark.slow
def test_the_planners_own_choice(device):
    assert_routed(routed_inputs(device, is_gated=True, rank=16, tokens=None if device == "cuda" else 20))


def test_a_bad_id_or_slot_stores_nothing(cuda):
    given = routed_inputs(cuda, rank=16)
    y, ids, slots = given[0], given[4], given[8]
    ids[1], slots[2] = torch.tensor([2**40, -5]), 7
    skipped = ids.where(torch.arange(len(ids), device=cuda)[:, None] > 2, -1)
    skipped[0] = ids[0]
    wanted = routed_oracle(*given[:4], skipped, *given[5:])
    with keyed_with(routed, given, CONFIGS[0]):
        routed(*given)
    assert_exact(y, wanted)


def test_a_rows_bits_do_not_depend_on_its_tile(cuda):
    given = routed_inputs(cuda, is_gated=True, rank=16)
    for at in (1, 2, 6, 7):
        given[at].normal_()
    first = [one[:3].clone() if at in (0, 1, 4, 6, 8) else one for at, one in enumerate(given)]
    with ow.batch_invariant():
        routed(*given), routed(*first)
    assert_exact(first[0], given[0][:3])


@pytest.mark.parametrize(
    ("scheme", "activations", "config", "has_lora"),
    [
        ("int4", None, keyed(16, 2, 1, 256, 3, 2), True),
        ("int4", None, keyed(128, 2, 2, 64, 3), False),
        ("mxfp4", None, keyed(32, 2, 2, 128, 3), False),
        ("fp8", None, keyed(64, 2, 1, 128, 3), True),
        ("fp8", "fp8", keyed(128, 2, 2, 128, 3, stack=2), False),
        ("fp8", "fp8", keyed(64, 2, 1, 128, 3), True),
        ("fp8", "fp8", keyed(16, 2, 1, 256, 3), False),
    ],
    ids=lambda value: named(value) if hasattr(value, "rows") else str(value),
)
def test_narrow_types_give_what_their_dense_values_do(
    few_processors, monkeypatch, scheme, activations, config, has_lora
):
    def random(*shape):
        return (torch.randn(shape, device=few_processors) * shape[-1] ** -0.5).bfloat16()

    ids, count, width, inner = skewed_ids(few_processors), len(SHARES), 512, 384
    blocks = {"block_size": (128, 128)} if scheme == "fp8" else {}
    dense = random(count, 2 * inner, width), random(count, width, inner)
    stacks = [one * 2 ** torch.randn(*one.shape[:2], 1, device=one.device).bfloat16() for one in dense]
    stacks = [quant.QuantWeight.quantize(one, scheme, **blocks) for one in stacks]
    shapes = (32, width), (2 * inner, 16), (16, inner), (width, 16)
    pool = moe.ExpertLora(*(random(3, count, *shape) for shape in shapes), ids[:, 0] % 4 - 1) if has_lora else None
    given, shares = (random(len(ids), width) * 20, *stacks, ids), torch.rand(ids.shape, device=ids.device)
    calls, call = [], ow.Op.__call__
    with monkeypatch.context() as patch:
        patch.setattr(ow.Op, "__call__", lambda op, *arguments: calls.append((op, arguments)))
        moe.experts(*given, shares, lora=pool, activations=activations)
    ((op, arguments),) = calls
    with keyed_with(op, arguments, config, config):
        got = call(op, *arguments).float()
    wanted = moe.experts(given[0], *(one.dequantize(torch.bfloat16) for one in stacks), ids, shares, lora=pool)
    assert (got - wanted).norm() <= (0.08 if activations else 0.01) * got.norm()
