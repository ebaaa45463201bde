"""Every error and warning that opweave raises on purpose."""


class OpweaveError(Exception):
    """The base of opweave's errors."""


class SpecError(OpweaveError):
    """A mistake in an op's spec. The message shows the line."""


class ArgumentError(OpweaveError, ValueError):
    """A call's argument does not fit the spec. Nothing was written."""


class BadValueError(ArgumentError):
    """An index, length or offset tensor holds a value outside its range. Nothing was written."""


class BackendError(OpweaveError, RuntimeError):
    """A back end is missing or failed."""


class CompileError(BackendError):
    """The CUDA or SYCL compiler refused the generated source."""


class ScheduleError(OpweaveError):
    """A schedule was asked for by name and does not fit the op, or a plan is slow under `strict()`."""


class SlowKernelWarning(UserWarning):
    """A call runs far slower than it could. The message shows the spec's line, the cause and what mends it."""
