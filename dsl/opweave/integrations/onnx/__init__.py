"""For ONNX models: pack GroupQueryAttention's inputs, and run single nodes on our kernels."""

from ...errors import BackendError as _BackendError

try:
    from .files import fuse_file
    from .fusion import NearMatch, fuse_qkv_gqa, fuse_qkv_gqa_rules, near_matches
    from .nodes import NodeFunction, node_function
except ModuleNotFoundError as error:
    raise _BackendError(
        f'ONNX support is missing ({error}); install it with `pip install ".[onnx]"` in an opweave checkout'
    ) from error

__all__ = [
    "NearMatch", "NodeFunction", "fuse_file", "fuse_qkv_gqa", "fuse_qkv_gqa_rules", "near_matches", "node_function",
]  # fmt: skip
