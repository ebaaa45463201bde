"""C++ spellings of a spec's names and types."""

import re

from ..ir.dtypes import DType, Packing

_TYPES = {"f32": "float", "i32": "int", "boolean": "u8"}


def c_type(dtype: DType) -> str:
    return _TYPES.get(dtype.name, dtype.name)


def packing_type(packing: Packing) -> str:
    return f"Packing<{packing.dtype.name}, 0x{''.join(f'{field:x}' for field in reversed(packing.order))}>"


def narrowed(dtype: DType, value: str) -> str:
    """A float, or a pack of them, rounded to a float type."""
    return f"{'encoded' if dtype.is_narrow else 'narrow'}<{c_type(dtype)}>({value})"


def ascii_name(name: str) -> str:
    escaped = "".join(c if c.isascii() else f"u{ord(c):04x}" for c in name)
    cleaned = re.sub(r"[\W_]+", "_", escaped).strip("_")
    return cleaned if cleaned[:1].isalpha() else f"v{cleaned}"


def comment(line: str) -> str:
    """Text that is safe after `//`, where a final backslash would swallow the next line."""
    return re.sub(r"[^ -~]", "?", line).rstrip("\\ ")


class Names:
    """Unique names that end in an underscore, as no keyword, macro or name in a template does."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def fresh(self, wanted: str) -> str:
        stem = name = ascii_name(wanted)
        number = 1
        while name in self._taken:
            number += 1
            name = f"{stem}{number}"
        self._taken.add(name)
        return f"{name}_"
