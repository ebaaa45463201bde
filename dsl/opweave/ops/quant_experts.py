"""The formats of `QuantWeight` as views of a stack of experts, and the specs of `ops/moe.py` through them.

A view takes its `depth`, since words do not tell it and no other argument has the experts' inner width.
"""

from itertools import product

from .. import In, Static, View, cdiv, e2m1, e4m3, e8m0, f32, frozen, i8, optional, u2, u4, view, widths
from ..runtime.op import Op
from . import moe
from .lora import F, K, N
from .moe import E
from .quant_weights import (
    FP8,
    GROUPS,
    NV_GROUP,
    W_OFFSET,
    W_SCALE,
    B,
    Decoded,
    G,
    in_words,
    of_fp8,
    of_integers,
    of_mxfp4,
    of_nf4,
    of_nvfp4,
)
from .quantizers import MX_GROUP

DEPTH = widths(K)[1]
_stack = view(F[E, N, K])


def small_integers(name: str, element: In, bits: int) -> View:
    def decode(
        depth: Static = DEPTH,
        codes: In = in_words(element, bits, E, N, K),
        weight_scales: In = frozen(W_SCALE[E, GROUPS, N]),
        zeros: In = optional(in_words(element, bits, E, GROUPS, N)),
        offsets: In = optional(frozen(W_OFFSET[E, GROUPS, N])),
        group: Static = G,
    ) -> Decoded:
        return of_integers(bits, codes, weight_scales, zeros, offsets, group)

    decode.__name__ = name
    return _stack(decode)


@_stack
def int8(
    depth: Static = DEPTH,
    codes: In = frozen(i8[E, N, K]),
    weight_scales: In = frozen(W_SCALE[E, GROUPS, N]),
    zeros: In = optional(frozen(i8[E, GROUPS, N])),
    offsets: In = optional(frozen(W_OFFSET[E, GROUPS, N])),
    group: Static = G,
) -> Decoded:
    return of_integers(8, codes, weight_scales, zeros, offsets, group)


@_stack
def fp8(
    depth: Static = DEPTH,
    codes: In = frozen(FP8[E, N, K]),
    weight_scales: In = frozen(W_SCALE[E, GROUPS, cdiv(N, B)]),
    group: Static = G,
    block: Static = B,
) -> Decoded:
    return of_fp8(codes, weight_scales, group, block)


@_stack
def mxfp4(
    depth: Static = DEPTH,
    codes: In = in_words(e2m1, 4, E, N, K),
    weight_scales: In = frozen(e8m0[E, cdiv(K, MX_GROUP), N]),
) -> Decoded:
    return of_mxfp4(codes, weight_scales)


@_stack
def nvfp4(
    depth: Static = DEPTH,
    codes: In = in_words(e2m1, 4, E, N, K),
    weight_scales: In = frozen(e4m3[E, cdiv(K, NV_GROUP), N]),
    row_scales: In = frozen(f32[E, N]),
) -> Decoded:
    return of_nvfp4(codes, weight_scales, row_scales)


@_stack
def nf4(
    depth: Static = DEPTH,
    codes: In = in_words(u4, 4, E, N, K),
    weight_scales: In = frozen(W_SCALE[E, GROUPS, N]),
    levels: In = frozen(f32[E, 16]),
    group: Static = G,
) -> Decoded:
    return of_nf4(codes, weight_scales, levels, group)


int2, int4 = small_integers("int2", u2, 2), small_integers("int4", u4, 4)
VIEWS = {one.__name__: one for one in (int2, int4, int8, fp8, mxfp4, nvfp4, nf4)}
NAMED_SCHEMES = ("int4", "fp8", "mxfp4", "nvfp4", "nf4")  # whose ops the commands know by name
# By the schemes of gate_up and down, and whether there are adapters. Few of them are ever needed.
EXPERTS: dict[tuple[str, str, bool], Op] = {}
_in_use = {"dense"}


def declared(gate_up: str, down: str, has_lora: bool) -> Op:
    if (key := (gate_up, down, has_lora)) not in EXPERTS:
        plain = moe.experts_with_lora if has_lora else moe.experts
        name = "_".join(dict.fromkeys([plain.__name__, gate_up, down]))
        schemes = {"gate_up": gate_up, "down": down}
        EXPERTS[key] = plain.with_views(name, **{stack: VIEWS[one] for stack, one in schemes.items() if one != "dense"})
    return EXPERTS[key]


def declare_with(scheme: str) -> None:
    """The ops that a new stack may be called with, since none can be declared while torch.compile traces the call."""
    _in_use.add(scheme)
    for other, has_lora in product(sorted(_in_use), (False, True)):
        declared(scheme, other, has_lora)
        declared(other, scheme, has_lora)
