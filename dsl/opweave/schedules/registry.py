"""The schedules, in the order in which they are asked to match a stage. `loops` takes what they leave."""

from typing import Any

from .chain.schedule import Chains
from .choices import Config
from .contraction.schedule import Contractions, Groupings
from .gather.schedule import Gathers, Scatters, Sortings
from .loops.config import LoopsConfig
from .schedule import Schedule

MATCHING: tuple[Schedule[Any], ...] = (Groupings(), Sortings(), Contractions(), Chains(), Scatters(), Gathers())
SCHEDULES = (*(name for schedule in MATCHING for name in schedule.names), "loops")
CONFIG_TYPES: tuple[type[Config], ...] = (LoopsConfig, *(form.config_type for one in MATCHING for form in one.forms))
