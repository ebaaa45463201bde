"""The schedules, in the order in which they are asked to match a stage. `loops` takes what they leave."""

from typing import Any

from .chain.schedule import Chains
from .choices import Config
from .contraction.schedule import Contractions, Groupings
from .gather.schedule import Gathers, Scatters, Sortings
from .loops.config import LoopsConfig
from .schedule import Schedule
from .steps.schedule import Recurrences
from .top_k.schedule import Rankings

MATCHING: tuple[Schedule[Any], ...] = (
    Groupings(), Sortings(), Recurrences(), Rankings(), Contractions(), Chains(), Scatters(), Gathers(),
)  # fmt: skip
SCHEDULES = (*(name for schedule in MATCHING for name in schedule.names), "loops")
CONFIG_TYPES: tuple[type[Config], ...] = (LoopsConfig, *(kind for one in MATCHING for kind in one.config_types))
