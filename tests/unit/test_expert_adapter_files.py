"""Adapters for experts as people have them, and those that must be refused. Loading runs no kernel."""

import pytest
import safetensors.torch
import torch
import transformers as tf

from adapting import built, edit_config, in_peft, saved_adapter
from mixtures import ON_STACKS, STACKS, mixture, old_stacks_adapter, pairs_adapter, stacks
from multimodal import TEXT
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters

EXPERTS = "model.layers.0.mlp.experts"
SQUARE = {"intermediate_size": 16, "moe_intermediate_size": 16}  # H = 2I


def in_the_pool(adapters, name):
    """The deltas of each layer's two stacks, read as `moe.ExpertLora` documents its fields."""
    slot, deltas = adapters._pool.adapters[name].slot, {}
    for layer in stacks(adapters._model):
        if (own := adapters._layers[layer].slots) is None or not (rank := int(own.ranks[slot])):
            continue
        a, b = own.gate_up_a[slot].double(), own.gate_up_b[slot, ..., :rank].double()
        parts = a.split(own.gate_up_b.shape[3], 1)
        gate_up = torch.cat([half @ part[:, :rank] for half, part in zip(b.chunk(len(parts), 1), parts)], 1)
        down = own.down_b[slot, ..., :rank].double() @ own.down_a[slot, :, :rank].double()
        deltas[layer] = [(own.scales[slot] * one).float() for one in (gate_up, down)]
    return deltas


def changes(model, merged):
    deltas = {name: [new - old for new, old in zip(both, stacks(model)[name])] for name, both in stacks(merged).items()}
    return {name: both for name, both in deltas.items() if any(one.any() for one in both)}


def check_loads_as(model, folder, merged):
    with Adapters(model) as adapters:
        adapters.load("one", folder)
        expected = changes(model, merged)
        torch.testing.assert_close(in_the_pool(adapters, "one"), expected)
        return adapters._layers[next(iter(expected))].slots.shape


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(path.read_bytes())), path)
    return folder


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "use_rslora": True}),
        ("qwen3_moe", {"target_modules": None, "target_parameters": ["down_proj"]}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj", "gate_up_proj"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["layers.1.mlp.experts.down_proj"]}),
        ("mixtral", ON_STACKS | {"rank_pattern": {"down_proj": 11}, "alpha_pattern": {r"0\..*gate_up_proj": -3}}),
        ("deepseek_v3", {"target_modules": "all-linear"}),
        ("gpt_oss", ON_STACKS),
    ],
    ids=str,
)
def test_stacks_are_pefts_merged_weights(kind, config, tmp_path):
    model = mixture(kind, num_hidden_layers=2)
    shape = check_loads_as(model, saved_adapter(model, tmp_path, **config), in_peft(model, tmp_path).merge_and_unload())
    assert (shape.parts, shape.rank) == (1, 16 if "rank_pattern" in config else 8)


@pytest.mark.parametrize("sizes", [{}, SQUARE], ids=["oblong", "square"])
@pytest.mark.parametrize("targets", [STACKS, STACKS[:1]], ids=str)
def test_pefts_packing_of_three_experts_at_rank_two(sizes, targets, tmp_path):
    model = mixture(num_local_experts=3, **sizes)
    saved_adapter(model, tmp_path, r=2, target_modules=[], target_parameters=targets)
    check_loads_as(model, tmp_path, in_peft(model, tmp_path).merge_and_unload())


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("sizes", [{}, SQUARE], ids=["oblong", "square"])
@pytest.mark.parametrize("targets", [STACKS, STACKS[:1], STACKS[1:]], ids=str)
def test_swapped_axes_are_read_as_their_release_read_them(kind, sizes, targets, tmp_path):
    model = mixture(kind, **sizes)
    check_loads_as(model, tmp_path, old_stacks_adapter(model, tmp_path, targets))
    for release, a_spans_last_axis in (("0.19.0", kind == "gpt_oss"), ("0.22.1.dev0@abc", kind != "gpt_oss")):
        merged = old_stacks_adapter(model, tmp_path, targets, a_spans_last_axis=a_spans_last_axis, peft_version=release)
        check_loads_as(model, tmp_path, merged)


@pytest.mark.parametrize("release", [None, "0.18.2.dev0@abc", "latest"])
def test_only_square_matrices_need_a_release(release, tmp_path):
    model = mixture(**SQUARE)
    check_loads_as(model, tmp_path, old_stacks_adapter(model, tmp_path, STACKS, peft_version=release))
    old_stacks_adapter(model, tmp_path, STACKS[:1], peft_version=release)
    with pytest.raises(ArgumentError, match=rf"peft_version is .* {EXPERTS} are square"):
        Adapters(model).load("one", tmp_path)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_pair_for_each_matrix(kind, tmp_path):
    model = mixture(kind, num_hidden_layers=2)
    shape = check_loads_as(model, tmp_path, merged := pairs_adapter(model, tmp_path))
    assert shape.parts == (1 if kind == "gpt_oss" else 2)
    if kind != "gpt_oss":
        torch.testing.assert_close(stacks(in_peft(model, tmp_path).merge_and_unload()), stacks(merged))


def test_pairs_for_some_experts_with_ranks_and_scales_of_their_own(tmp_path):
    def takes(layer, expert, matrix):
        rank, alpha = 9 if (expert, matrix) == (3, "w3") else 4, 1 if matrix == "w2" else 8
        return layer == 1 and expert % 2 and (rank, alpha / rank**0.5)

    model, patterns = mixture("mixtral", num_hidden_layers=2), {"rank_pattern": {"3.w3": 9}, "alpha_pattern": {"w2": 1}}
    names = r"model\.layers\.1\.block_sparse_moe\.experts\.[13]\.w\d"
    merged = pairs_adapter(model, tmp_path, takes, target_modules=names, use_rslora=True, **patterns)
    check_loads_as(model, tmp_path, merged)


def test_pairs_for_up_alone_need_one_a(tmp_path):
    model = mixture()
    merged = pairs_adapter(model, tmp_path, lambda *place: "up_proj" in place and (4, 2), target_modules=["up_proj"])
    assert check_loads_as(model, tmp_path, merged).parts == 1


def test_scales_far_apart_lose_nothing_in_fp16(tmp_path):
    model = mixture()
    merged = pairs_adapter(
        model, tmp_path, lambda *place: (4, 2**-14 if "down_proj" in place else 2), alpha_pattern={"down_proj": 2**-12}
    )
    expected, adapters = changes(model, merged)[EXPERTS], Adapters(model.half())
    adapters.load("one", tmp_path)
    for got, wanted in zip(in_the_pool(adapters, "one")[EXPERTS], expected):
        assert (got - wanted).norm() < 4e-3 * wanted.norm()


def test_adapters_keep_their_weights_as_the_pool_grows_and_slots_are_reused(tmp_path):
    model = mixture()
    merged = {
        "stacks": old_stacks_adapter(model, tmp_path / "stacks", STACKS),
        "pairs": pairs_adapter(model, tmp_path / "pairs"),
        "wide": pairs_adapter(model, tmp_path / "wide", lambda *_: (12, 1), r=12, lora_alpha=12),
        "down": old_stacks_adapter(model, tmp_path / "down", STACKS[1:]),
    }
    adapters, loaded = Adapters(model), {}
    for name, source in [
        *zip("abc", merged),
        ("a", "down"),
        ("b", "down"),
        ("c", "down"),
        *zip("defghi", [*merged] * 2),
    ]:
        adapters.load(name, tmp_path / source)
        loaded[name] = changes(model, merged[source])
        torch.testing.assert_close({name: in_the_pool(adapters, name) for name in loaded}, loaded)
    own = adapters._layers[EXPERTS].slots
    assert own.gate_up_a.shape == (16, 4, 32, 32) and all(one.is_contiguous() for one in own.tensors.values())


def test_experts_take_memory_only_when_asked_and_as_their_weights_do(tmp_path):
    model = mixture(num_hidden_layers=2)
    path = saved_adapter(model, tmp_path, r=8, **ON_STACKS) / "adapter_model.safetensors"
    weights = sum(one.nbytes for one in safetensors.torch.load_file(path).values())
    with Adapters(model, slots=3) as adapters:
        before = adapters.nbytes
        adapters.load("one", tmp_path)
        assert 3 * weights <= adapters.nbytes - before < 3.01 * weights
    with Adapters(model, slots=3, rank=8, targets=["experts"]) as adapters:
        assert 3 * weights <= adapters.nbytes < 3.01 * weights
        with pytest.raises(ArgumentError, match=rf"rank 9, and the pool has rank 8 on {EXPERTS}"):
            adapters.load("one", saved_adapter(mixture(num_hidden_layers=2), tmp_path, r=9, **ON_STACKS))
    with pytest.raises(ArgumentError, match=f"{EXPERTS}, which the pool leaves out"):
        Adapters(model, targets=["q_proj"]).load("one", tmp_path)


def test_a_pool_that_a_graph_holds_takes_pairs_under_one_a(tmp_path):
    model = mixture()
    merged, adapters = pairs_adapter(model, tmp_path), Adapters(model, targets=["experts"], rank=8)
    adapters._pool.is_captured = True
    held = adapters._layers[EXPERTS].slots
    adapters.load("one", tmp_path)
    assert adapters._layers[EXPERTS].slots is held
    torch.testing.assert_close(in_the_pool(adapters, "one"), changes(model, merged))


def stacks_for(**sizes):
    return lambda folder: saved_adapter(mixture(**{"num_hidden_layers": 2} | sizes), folder, **ON_STACKS)


def pairs_for(**sizes):
    return lambda folder: pairs_adapter(mixture(**{"num_hidden_layers": 2} | sizes), folder)


def with_config(make, **fields):
    return lambda folder: (make(folder), edit_config(folder, **fields))


def with_tensors(make, edit):
    return lambda folder: (make(folder), edit_tensors(folder, edit))


def without(part):
    return lambda tensors: {key: one for key, one in tensors.items() if part not in key}


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): one for key, one in tensors.items()}


REFUSALS = [
    (stacks_for(num_local_experts=8), r"layer\.lora_A has shape \[32, 32\], expected \[16, 32\].* has 4 experts"),
    (stacks_for(moe_intermediate_size=40), r"layer\.lora_B has shape \[80, 16\], .* for another model"),
    (stacks_for(num_hidden_layers=1), r"target_parameters takes in model\.layers\.1\.mlp\.experts, which has no"),
    (stacks_for(num_hidden_layers=3), r"layers\.2\.mlp\.experts, and this model has no such layer"),
    (with_config(stacks_for(), r=2), "the config gives rank 2 on gate_up_proj and 2 on down_proj"),
    (with_config(stacks_for(), target_parameters=STACKS[1:]), r"unexpected .*experts\.base_layer\.lora_A"),
    (with_config(stacks_for(), target_parameters=[]), "target_parameters leaves out"),
    (with_config(stacks_for(), target_parameters="down_proj"), "target_parameters is 'down_proj', expected a list"),
    (with_config(stacks_for(), target_parameters=[*STACKS, "gate.weight"]), r"takes in .*mlp\.gate, which has no"),
    (with_tensors(stacks_for(), without("base_layer.lora_B")), r"lacks .*experts\.base_layer\.lora_B"),
    (with_tensors(stacks_for(), lambda tensors: {key: one / 0 for key, one in tensors.items()}), "experts hold NaN"),
    (pairs_for(num_local_experts=8), r"experts\.4\.down_proj, and this model has 4 experts"),
    (pairs_for(num_local_experts=2), r"target_modules takes in .*experts\.2\.gate_proj, which has no weights"),
    (pairs_for(num_hidden_layers=1), r"target_modules takes in .*layers\.1\.mlp\.experts\.0\.gate_proj"),
    (pairs_for(moe_intermediate_size=40), r"experts\.0\.down_proj\.lora_A has shape \[4, 40\], expected \[4, 24\]"),
    (with_config(pairs_for(), target_modules=["up_proj"]), r"leave out .*experts\.0\.down_proj, which has weights"),
    (with_config(pairs_for(), use_dora=True), "use_dora is true, .* not implement on a Qwen3MoeExperts"),
    (with_tensors(pairs_for(), without("2.up_proj.lora_B")), r"lacks .*experts\.2\.up_proj\.lora_B"),
    (with_tensors(pairs_for(), renamed("up_proj", "wi")), r"experts \['down_proj', 'gate_proj', 'wi'\], expected"),
    (with_tensors(pairs_for(), without("down_proj")), r"takes in .*experts\.0\.down_proj, which has no weights"),
]  # fmt: skip


@pytest.mark.parametrize(("make", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_a_refusal_names_its_cause_and_changes_nothing(make, message, tmp_path):
    model = mixture(num_hidden_layers=2)
    merged, adapters = old_stacks_adapter(model, tmp_path / "kept", STACKS), Adapters(model, targets=["experts"])
    adapters.load("one", tmp_path / "kept")
    before = adapters.nbytes
    make(tmp_path / "wrong")
    with pytest.raises(ArgumentError, match=message):
        adapters.load("one", tmp_path / "wrong")
    assert (adapters.names, adapters.nbytes) == (("one",), before)
    torch.testing.assert_close(in_the_pool(adapters, "one"), changes(model, merged))


def test_experts_that_opweave_cannot_run_are_named(tmp_path):
    llama4 = built(tf.Llama4ForCausalLM, tf.Llama4TextConfig(**TEXT, intermediate_size_mlp=32, num_local_experts=2))
    for model, targets, message in (
        (mixture(hidden_act="mish"), STACKS, rf"activation is none of .* so {EXPERTS} takes no adapters"),
        (mixture("gpt_oss"), ["down_proj", "down_proj_bias"], r"experts\.down_proj_bias, which opweave does not"),
        (llama4, STACKS, "that Llama4TextExperts is no linear layer"),
    ):
        saved_adapter(model, tmp_path, target_modules=[], target_parameters=targets)
        with pytest.raises(ArgumentError, match=message):
            Adapters(model).load("one", tmp_path)
