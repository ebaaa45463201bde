"""Fuses a model from one file into another, which appears whole or not at all."""

from __future__ import annotations

import itertools
import os
import tempfile
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from ...errors import ArgumentError
from .fusion import fuse_qkv_gqa
from .models import all_nodes


def fuse_file(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> int:
    """`fuse_qkv_gqa` from file to file. Returns the number fused.

    External data go to a new file beside the target, unless the target is the source. No data file is overwritten.
    """
    source, target = Path(source), Path(target)
    if target.is_dir() or not target.parent.is_dir():
        raise ArgumentError(f"cannot write {target}: expected a file in a folder that exists")
    model = _load(source)
    count = fuse_qkv_gqa(model)
    is_in_place = target.exists() and source.parent.resolve() / source.name == target.parent.resolve() / target.name
    data = _free_name(target) if _has_external_data(model) and not is_in_place else None
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
        try:
            ir.save(model, Path(folder, target.name), "protobuf", external_data=data)
        except (OSError, ValueError) as error:
            raise ArgumentError(f"cannot write {target} from {source}: {error}") from None
        # The model comes last, so that it never names data that are not there.
        for name in filter(None, (data, target.name)):
            if Path(folder, name).exists():
                Path(folder, name).replace(target.with_name(name))
    return count


def _load(path: Path) -> ir.Model:
    try:
        model = ir.load(path, "protobuf")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError as error:
        raise ArgumentError(f"{path} is not an ONNX model, or is cut short: {error}") from None
    if not (model.ir_version and model.opset_imports):
        raise ArgumentError(f"{path} is not an ONNX model, or is cut short: it names no IR version and opset")
    return model


def _has_external_data(model: ir.Model) -> bool:
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    tensors += [attribute.value for node in all_nodes(model) for attribute in node.attributes.values()]
    return any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)


def _free_name(target: Path) -> str:
    names = (f"{target.name}{f'.{number}' * bool(number)}.data" for number in itertools.count())
    return next(name for name in names if not os.path.lexists(target.with_name(name)))
