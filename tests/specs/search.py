"""Tries generated specs until one fails, and shrinks that one."""

import faulthandler
import json
import os
from collections import Counter

import hypothesis
from hypothesis import HealthCheck, Phase

from .statements import STATEMENTS, trials
from .trial import FORMS

_MOST_SECONDS = 300  # for one trial


def search(device, seed, count, shrink=True, journal=os.devnull, statements=tuple(STATEMENTS), forms=None):
    """Counts what happened. The journal has each trial before it runs, so that a crash or a hang has a name."""
    seen, sources = Counter(), set()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate, *[Phase.shrink] * shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(trials(statements))
    def agrees_with_plain_python(trial):
        if trial.source in sources and not seen["failed"]:  # Hypothesis often varies the sizes alone
            return
        print(json.dumps({"trial": repr(trial)}), file=lines, flush=True)
        if journal != os.devnull:  # a kernel that never ends would not let Python raise
            faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
        try:
            outcome = trial.run(forms or FORMS[device])
        except Exception as error:
            seen["failed"] += 1
            error.add_note(
                f"To see it again:\n\nfrom specs.trial import Trial\n\n{trial!r}.run({forms or FORMS[device]})"
            )
            raise
        seen.update(outcome)
        sources.add(trial.source)
        print(json.dumps({"source": trial.source, "seen": list(outcome), "trial": ""}), file=lines, flush=True)

    with open(journal, "w") as lines:
        agrees_with_plain_python()
    return seen
