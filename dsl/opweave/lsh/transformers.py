"""Hands our functions to transformers' YOSO models."""

import importlib

from ..errors import BackendError
from . import calls


def use_in_transformers() -> None:
    """From now on, YOSO models with `use_expectation=False` run on our kernels, on any device.

    Call it before you build a model on CUDA, or transformers first tries to fetch a kernel of its own.
    """
    try:
        models = importlib.import_module("transformers.models.yoso.modeling_yoso")
    except ImportError as error:
        raise BackendError(f"transformers' YOSO models are missing ({error}); `pip install transformers`") from error
    if not hasattr(models, "lsh_cumulation"):
        raise BackendError("this release of transformers has no modeling_yoso.lsh_cumulation to hold our kernels")
    vars(models)["lsh_cumulation"] = calls
