"""Every built-in op by its name. Importing this traces them all."""

from ..runtime.op import Op
from . import (
    attention,
    lora,
    lora_dropout,
    lsh,
    moe,
    paged_attention,
    plain_attention,
    quant_experts,
    quant_linear,
    quant_weights,
    quantizers,
)

_MODULES = lora, lora_dropout, quant_linear, quantizers, attention, plain_attention, paged_attention, lsh, moe
_DECLARED = [value for module in _MODULES for value in vars(module).values()]
_THROUGH_VIEWS = [*quant_weights.LINEAR.values(), *quant_weights.LORA_LINEAR.values(), quant_weights.LORA_LINEAR_W8A8]
_THROUGH_VIEWS += lora_dropout.LORA_LINEAR.values()
_THROUGH_VIEWS += [
    quant_experts.declared(scheme, scheme, has_lora)
    for has_lora in (False, True)
    for scheme in quant_experts.NAMED_SCHEMES
]
BUILT_IN: dict[str, Op] = {op.__name__: op for op in (*_DECLARED, *_THROUGH_VIEWS) if isinstance(op, Op)}
