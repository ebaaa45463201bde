"""Intel's JIT library, which compiles SYCL C++ to SPIR-V. Its interface is private and has changed before.

Run as a script with the library's path, this compiles one kernel: the test of a version that we do not know.
"""

import ctypes
import sys
from ctypes import POINTER, Structure, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

KNOWN_VERSIONS = ("2026.0.0", "2026.2.1")
_SPIRV_FORMAT = 2
SPIRV_MAGIC = b"\x03\x02\x23\x07"


class _Array(Structure):
    _fields_ = (("start", c_void_p), ("count", c_size_t))

    def items(self, element: Any) -> list[Any]:
        return list(ctypes.cast(self.start, POINTER(element))[: self.count]) if self.count else []


class _SourceFile(Structure):
    _fields_ = (("name", c_char_p), ("contents", c_char_p))


class _DeviceImage(Structure):
    _fields_ = (
        ("format", c_uint32),
        ("address_bits", c_uint64),
        ("binary", _Array),
        ("symbols", _Array),
        ("properties", _Array),
    )


class _Outcome(Structure):
    _fields_ = (("failed", c_int), ("images", _Array), ("options", c_char_p), ("bitcode", _Array), ("log", c_char_p))


def _options_of_2025(source: str) -> list[str]:
    """For the runtime that torch 2.11 and 2.12 for XPU pin."""
    # Its wheel lacks the device libraries that it links by default. Our kernels need none.
    options = ["-fno-sycl-device-lib=all"]
    # It ignores a kernel's properties, and a warp of another size gives wrong sums.
    return options + ["-fsycl-default-sub-group-size=32"] * ("sub_group_size<32>" in source)


def compile_images(library: str, source: str, options: list[str]) -> tuple[list[bytes], str | None]:
    """The SPIR-V modules, or the compiler's errors."""
    entry = ctypes.CDLL(library).compileSYCL
    entry.argtypes, entry.restype = (_SourceFile, _Array, _Array, _Array, c_bool, c_uint32), _Outcome
    if Path(library).with_name("libsycl.so.8").exists():
        options = [*options, *_options_of_2025(source)]
    flags = (c_char_p * len(options))(*map(str.encode, options))
    file, flag_array = _SourceFile(b"opweave.cpp", source.encode()), _Array(ctypes.addressof(flags), len(flags))
    outcome = entry(file, _Array(), flag_array, _Array(), False, _SPIRV_FORMAT)
    if outcome.failed:
        return [], outcome.log.decode()
    images = [image for image in outcome.images.items(_DeviceImage) if image.symbols.count]
    return [ctypes.string_at(image.binary.start, image.binary.count) for image in images], None


if __name__ == "__main__":
    modules, errors = compile_images(
        sys.argv[1],
        "#include <sycl/ext/oneapi/kernel_properties/properties.hpp>\n"
        'extern "C" SYCL_EXTERNAL '
        "SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((sycl::ext::oneapi::experimental::nd_range_kernel<1>))\n"
        "void probe(int* out) { *out = 1; }",
        [],
    )
    sys.exit(
        errors or not any(module.startswith(SPIRV_MAGIC) and b"__sycl_kernel_probe" in module for module in modules)
    )
