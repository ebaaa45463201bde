"""Takes the choice of schedule away from the planner."""

from contextlib import AbstractContextManager

from ..errors import ScheduleError
from ..runtime.op import overriding
from ..schedules.choices import Overrides
from ..schedules.registry import SCHEDULES


def overrides_for(schedule: str | None, gpu_forms: bool) -> Overrides:
    if schedule not in (None, *SCHEDULES):
        raise ScheduleError(f"there is no schedule {schedule!r}; there are {', '.join(SCHEDULES)}")
    return Overrides(schedule, gpu_forms)


def forcing(schedule: str | None = None, *, gpu_forms: bool = False) -> AbstractContextManager[None]:
    """Inside, calls use `schedule` wherever it fits, and raise if it fits no stage.

    With `gpu_forms`, CPU tensors go through the schedules' GPU forms, with emulated warps. That is slow.
    """
    return overriding(schedule=overrides_for(schedule, gpu_forms).schedule, gpu_forms=gpu_forms)
