"""The built-in specs. Private: call them through `opweave.lora`."""

from ..runtime.op import Op
from . import lora

BUILT_IN: dict[str, Op] = {name: value for name, value in vars(lora).items() if isinstance(value, Op)}
