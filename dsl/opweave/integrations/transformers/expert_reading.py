"""An adapter's weights for one layer's experts, in either of PEFT's forms: whole stacks, or a pair for each matrix."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Reversible, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from ...errors import ArgumentError
from .config import Config
from .expert_layers import Experts
from .expert_slots import ExpertWeights
from .layers import Layer
from .naming import numbered_as, without_numbers
from .parts import check_parts, missing_weights

_PAIR = re.compile(r"(\d+)\.(\w+)\.lora_.+")
# The ways to name an expert's matrices, and each one's role.
_WITH_A_GATE = (
    {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"},
    {"w1": "gate", "w3": "up", "w2": "down"},
    {"gate_up_proj": "both", "down_proj": "down"},
)
_WITHOUT = ({"up_proj": "both", "down_proj": "down"},)


@dataclass(frozen=True)
class _Factors:
    """Of one role's matrices in all experts."""

    a: Tensor  # [E, r, inputs]
    b: Tensor  # [E, outputs, r]
    scales: Sequence[float]  # 0 for an expert that is left alone


def expert_weights(
    path: Path, config: Config, layer: Experts, saved_as: str, parts: Mapping[str, Tensor]
) -> ExpertWeights:
    layer.check_weight()
    read = _from_pairs if has_pairs(parts) else from_stacks
    factors = read(path, config, layer, saved_as, parts)
    scale = shared_scale(factors)

    def ready(role: str) -> tuple[Tensor, Tensor]:
        (outputs, inputs), own = matrix_sizes(layer, role), factors.get(role)
        if own is None:
            empty = torch.empty(layer.count, 0, inputs, dtype=layer.dtype, device=layer.device)
            return empty, empty.new_empty(layer.count, outputs, 0)
        ratios = torch.tensor([one / scale for one in own.scales], dtype=torch.float32, device=layer.device)
        b = own.b.to(layer.device).float() * ratios[:, None, None]  # so that it is rounded once
        return own.a.to(layer.device, layer.dtype), b.to(layer.dtype)

    if factors.keys() & {"gate", "up"}:
        first_a, first_b = _gate_and_up(ready("gate"), ready("up"), is_interleaved=layer.is_interleaved)
    else:
        first_a, first_b = ready("both")
        first_a = first_a[:, None]
    weights = ExpertWeights(first_a, first_b, *ready("down"), scale)
    return weights.joined(is_interleaved=True) if layer.is_interleaved else weights  # those are fast with one A only


def has_pairs(parts: Collection[str]) -> bool:
    return any(map(_PAIR.fullmatch, parts))


def shared_scale(factors: Mapping[str, _Factors]) -> float:
    """The op takes one. Against the least, the others make no B smaller, which fp16 might lose."""
    return min((one for own in factors.values() for one in own.scales if one), key=abs, default=1.0)


def targeted_stacks(config: Config, layer: Experts, saved_as: str) -> dict[str, str]:
    """The parameter's name for each role that the config takes in."""
    keys = {role: f"{saved_as}.{name}" for role, name in zip(("both", "down"), layer.parameter_names)}
    return {role: key for role, key in keys.items() if config.targets_parameter(key)}


def prefixes_of(roles: Reversible[str]) -> dict[str, str]:
    """PEFT wraps the module once for each target, the first innermost, so a key's depth tells whose it is."""
    return {role: "base_layer." * depth for depth, role in enumerate(reversed(roles))}


def matrix_sizes(layer: Experts, role: str) -> tuple[int, int]:
    """A matrix's outputs and inputs."""
    if role == "down":
        return layer.outputs, layer.inner
    return layer.gate_up_width if role == "both" else layer.inner, layer.inputs


def _gate_and_up(
    gate: tuple[Tensor, Tensor], up: tuple[Tensor, Tensor], *, is_interleaved: bool
) -> tuple[Tensor, Tensor]:
    """A has one part if one serves both."""
    rank, pad = max(gate[0].shape[1], up[0].shape[1]), torch.nn.functional.pad
    own_as = [pad(a, (0, 0, 0, rank - a.shape[1])) for a, _ in (gate, up) if a.shape[1]]
    b = torch.stack([pad(b, (0, rank - b.shape[2])) for _, b in (gate, up)], dim=2 if is_interleaved else 1)
    return torch.stack(own_as[:1] if torch.equal(own_as[0], own_as[-1]) else own_as, dim=1), b.flatten(1, 2)


def from_stacks(
    path: Path, config: Config, layer: Experts, saved_as: str, parts: Mapping[str, Tensor]
) -> dict[str, _Factors]:
    for name in layer.module._parameters.keys() - layer.parameter_names:
        if config.targets_parameter(f"{saved_as}.{name}"):
            raise config.error("target_parameters", f"takes in {layer.name}.{name}, which opweave does not implement")
    if not (keys := targeted_stacks(config, layer, saved_as)):
        raise config.error("target_parameters", f"leaves out {layer.name}, which has weights")
    prefixes = prefixes_of(keys)
    given_as = {role: parts.get(f"{prefix}lora_A") for role, prefix in prefixes.items()}
    is_swapped, shapes = _is_swapped(config, layer, given_as), dict[str, list[int]]()
    for role, key in keys.items():
        ranks, (outputs, inputs) = layer.count * config.rank(key), matrix_sizes(layer, role)[:: -1 if is_swapped else 1]
        shapes |= {f"{prefixes[role]}lora_A": [ranks, inputs], f"{prefixes[role]}lora_B": [outputs, ranks]}
    given = " and ".join(f"{config.rank(key)} on {key.rpartition('.')[2]}" for key in keys.values())
    cause = f"the config gives rank {given}, and this model has {layer.count} experts, so it may be for other experts"
    check_parts(path, layer.name, parts, shapes, cause)
    factors = {}
    for role, key in keys.items():
        a = parts[f"{prefixes[role]}lora_A"].unflatten(0, (layer.count, -1))
        b = parts[f"{prefixes[role]}lora_B"].unflatten(1, (-1, layer.count)).permute(2, 0, 1)  # experts vary fastest
        factors[role] = _Factors(*((b.mT, a.mT) if is_swapped else (a, b)), [config.scale(key)] * layer.count)
    return factors


def _is_swapped(config: Config, layer: Experts, given_as: Mapping[str, Tensor | None]) -> bool:
    """Whether A spans a matrix's outputs and B its inputs, as some releases of PEFT wrote them."""
    for role, a in given_as.items():
        outputs, inputs = matrix_sizes(layer, role)
        if a is None or outputs != inputs or a.shape[1:] != (inputs,):
            return a is not None and a.shape[1:] == (outputs,)
    found = re.match(r"(\d+)\.(\d+)\.(\d+)(\.?dev)?", str(config.release))
    release = tuple(map(int, found.groups()[:3])) if found else ()
    is_between_releases = found and found[4] and (0, 18, 1) < release <= (0, 19, 1)
    if (found and not is_between_releases) or (config.release is None and layer.module.is_transposed):
        # Before 0.19 every stack was taken as [E, inputs, outputs], and 0.19.0 had the rule the wrong way round.
        return release == (0, 19, 0) or (release < (0, 19, 0) and not layer.module.is_transposed)
    raise config.error(
        "peft_version",
        f"is {'missing' if config.release is None else f'{config.release!r:.40}'}, and the adapted matrices of "
        f"{layer.name} are square, so nothing tells whether A spans their inputs or, as before PEFT 0.19.1, their "
        'outputs; set it to the release that trained the adapter, such as "0.18.1"',
    )


def _from_pairs(
    path: Path, config: Config, layer: Experts, saved_as: str, parts: Mapping[str, Tensor]
) -> dict[str, _Factors]:
    by_role: dict[str, dict[int, str]] = {}
    roles = _roles(path, layer, pairs := _pairs_in(parts))
    for number, matrix in sorted(pairs):
        name = by_role.setdefault(roles[matrix], {})[number] = f"{number}.{matrix}"
        if number >= layer.count:
            cause = f"this model has {layer.count} experts: it was made for other experts"
            raise ArgumentError(f"{path} has weights for {layer.name}.{name}, and {cause}")
        if config.lists_its_targets and not config.targets(f"{saved_as}.{name}"):
            raise config.error(
                "target_modules", f"and the fields that narrow it leave out {saved_as}.{name}, which has weights"
            )
    shapes: dict[str, list[int]] = {}
    for role, names in by_role.items():
        for name in names.values():
            rank, (outputs, inputs) = config.rank(f"{saved_as}.{name}"), matrix_sizes(layer, role)
            shapes |= {f"{name}.lora_A": [rank, inputs], f"{name}.lora_B": [outputs, rank]}
    check_parts(path, layer.name, parts, shapes, "r or rank_pattern gives it that rank")
    return {role: _stacked(config, layer.count, saved_as, names, parts) for role, names in by_role.items()}


def _roles(path: Path, layer: Experts, pairs: Collection[tuple[int, str]]) -> Mapping[str, str]:
    spellings, given = _WITH_A_GATE if layer.gate_up_width > layer.inner else _WITHOUT, {name for _, name in pairs}
    for roles in spellings:
        if given <= roles.keys():
            return roles
    expected = " or ".join(str(list(roles)) for roles in spellings)
    raise ArgumentError(f"{path} names the matrices of {layer.name} {sorted(given)}, expected some of {expected}")


def _pairs_in(parts: Mapping[str, Tensor]) -> set[tuple[int, str]]:
    """Each expert's number and matrix."""
    return {(int(found[1]), found[2]) for found in map(_PAIR.fullmatch, parts) if found}


def _stacked(
    config: Config, count: int, saved_as: str, names: Mapping[int, str], parts: Mapping[str, Tensor]
) -> _Factors:
    pairs = {number: (parts[f"{name}.lora_A"], parts[f"{name}.lora_B"]) for number, name in names.items()}
    rank, (some_a, some_b) = max(len(a) for a, _ in pairs.values()), next(iter(pairs.values()))
    all_a = some_a.new_zeros(count, rank, some_a.shape[1], dtype=torch.float32)
    all_b = all_a.new_zeros(count, len(some_b), rank)
    for number, (a, b) in pairs.items():
        all_a[number, : len(a)], all_b[number, :, : len(a)] = a, b
    scales = [config.scale(f"{saved_as}.{names[number]}") if number in names else 0 for number in range(count)]
    return _Factors(all_a, all_b, scales)


def check_no_expert_is_missing(
    path: Path, config: Config, layers: Mapping[str, Layer], saved_as: Mapping[str, str],
    parts: Mapping[str, Mapping[str, Tensor]],
) -> None:  # fmt: skip
    """Pairs for fewer experts or layers than the model has would fit it, so the config must say that it means that."""
    pairs = {name: own for name, saved in saved_as.items() if (own := _pairs_in(parts[saved]))}
    siblings = {without_numbers(name): name for name in pairs}
    for name, layer in layers.items() if config.lists_its_targets else ():
        if not (isinstance(layer, Experts) and (sibling := siblings.get(without_numbers(name)))):
            continue
        saved = numbered_as(saved_as[sibling], name)
        for number, matrix in product(range(layer.count), _roles(path, layer, pairs[sibling])):
            if (number, matrix) not in pairs.get(name, ()) and config.targets(key := f"{saved}.{number}.{matrix}"):
                raise missing_weights(path, config, "target_modules", key)
