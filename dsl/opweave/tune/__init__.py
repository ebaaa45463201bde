"""The autotune sweep: times an op's schedules and configs on a device, and stores the best in a tuning table."""

from .models import model_cases
from .sweeping import Outcome, Progress, Sweep, sweep

__all__ = ["Outcome", "Progress", "Sweep", "model_cases", "sweep"]
