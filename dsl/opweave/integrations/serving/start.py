"""What a server does once its layers are ours, before it captures any graph."""

from collections import Counter
from collections.abc import Sequence
from importlib.metadata import version

import torch

from ...runtime.backend import backend_for, compile_units
from .variants import Declined, Layer, Routed, Sharded, Whole, sources


def compile_ahead(
    layers: Sequence[Layer], device: torch.device, slots: int, is_invariant: bool, most_rows: int | None
) -> str:
    """Returns the line for the host's log."""
    target = backend_for(device).target
    compile_units(sources(layers, target, is_invariant, most_rows, [slots]), target)
    linear = [layer for layer in layers if isinstance(layer, Whole | Sharded)]
    fused = sum(isinstance(layer, Whole) and layer.is_fused for layer in linear)
    return (
        f"opweave {version('opweave')} runs the LoRA of {len(linear)} linear layers: {fused} inside the base product, "
        f"{len(linear) - fused} after it{', batch-invariant' * is_invariant}{_of_experts(layers)}"
    )


def _of_experts(layers: Sequence[Layer]) -> str:
    taken = sum(isinstance(layer, Routed) for layer in layers)
    reasons = Counter(layer.reason for layer in layers if isinstance(layer, Declined))
    if not taken and not reasons:
        return ""
    kept = "".join(f"; the host keeps {count} for {reason}" for reason, count in reasons.items())
    return f". It runs {taken} of {taken + reasons.total()} expert layers{kept}"
