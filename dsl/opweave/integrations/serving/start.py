"""What a server does once its layers are ours, before it captures any graph."""

from collections.abc import Sequence
from importlib.metadata import version

import torch

from ...runtime.backend import backend_for, compile_units
from .variants import Layer, Whole, sources


def compile_ahead(
    layers: Sequence[Layer], device: torch.device, slots: int, is_invariant: bool, most_rows: int | None
) -> str:
    """Returns the line for the host's log."""
    target = backend_for(device).target
    compile_units(sources(layers, target, is_invariant, most_rows, [slots]), target)
    fused = sum(isinstance(layer, Whole) and layer.is_fused for layer in layers)
    return (
        f"opweave {version('opweave')} runs the LoRA of {len(layers)} linear layers: {fused} inside the base product, "
        f"{len(layers) - fused} after it{', batch-invariant' * is_invariant}"
    )
