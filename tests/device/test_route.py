import pytest
import torch

from helpers import add_lora_oracle, assert_exact, indices, lora_inputs, shrink_oracle
from opweave import lora
from opweave.ir.groups import TILE_HEIGHTS


def even_tiles(members, height):
    units = torch.arange(len(members)).split(16)
    shares = torch.arange(len(units)).tensor_split(-(-len(members) // height))
    return [[members[at] for unit in share for at in units[unit]] for share in shares]


@pytest.mark.parametrize(("rows", "slots"), [(0, 3), (1, 1), (33, 4), (700, 2), (1500, 600), (9000, 5000), (5, 0)])
def test_a_plan_is_a_stable_sort_cut_into_tiles(any_form, rows, slots):
    keys, capacity = torch.randint(-1, slots, (rows,)), rows + 7
    words = lora.route(keys.to(any_form), slots, capacity)._buffer.tolist()
    groups = [(key, (keys == key).nonzero().flatten().tolist()) for key in range(slots)]
    tables = [min(capacity, slots + capacity // height) for height in TILE_HEIGHTS]
    keys_at = 4 * sum(tables)
    assert words[keys_at : keys_at + capacity] == keys.tolist() + [-1] * 7
    order = words[keys_at + capacity :]
    for level, height in enumerate(TILE_HEIGHTS):
        table = [words[4 * tile : 4 * tile + 4] for tile in range(sum(tables[:level]), sum(tables[: level + 1]))]
        expected = [(key, tile) for key, members in groups if members for tile in even_tiles(members, height)]
        assert all(tile[3] == len(expected) for tile in table)
        assert [(key, order[first : first + count]) for key, first, count, _ in table[: len(expected)]] == expected


def test_rows_past_a_padded_plan_have_no_adapter(scheduled):
    y, x, a, b = lora_inputs(scheduled, tokens=40)
    plan = lora.route(indices([3] * 20, scheduled), 4, padded=True)
    plan.update(indices([0, 1, -1, 2, 2], scheduled))
    slots = indices([0, 1, -1, 2, 2] + [-1] * 35)
    expected, h = add_lora_oracle(y, x, a, b, slots), x.new_full((40, 16), torch.nan)
    lora.add_lora(y, x, a, b, plan)
    lora.bgmv_shrink(x, a, h, plan)
    assert_exact(y, expected)
    assert_exact(h, shrink_oracle(x, a, h, slots, 1))


def test_a_plan_keeps_no_reference_to_its_indices(device):
    y, x, a, b = lora_inputs(device)
    slots = indices([0, 1, 2, 3] * 2, device)
    plan, expected = lora.route(slots, 4), add_lora_oracle(y, x, a, b, slots)
    slots.zero_()
    lora.add_lora(y, x, a, b, plan)
    assert_exact(y, expected)
