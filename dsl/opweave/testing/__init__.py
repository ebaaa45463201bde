"""Checks an op's kernels against its spec. `fuzz` needs the `fuzz` extra."""

from .cases import Case
from .compare import Expected, MismatchError, check, evaluate
from .fuzzing import fuzz
from .schedule import forcing
from .training import training_cases

__all__ = ["Case", "Expected", "MismatchError", "check", "evaluate", "forcing", "fuzz", "training_cases"]
