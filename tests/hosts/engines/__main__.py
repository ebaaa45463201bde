"""Runs whole engines without LoRA, with the host's own and with opweave, and prints the tables of all kept runs."""

import argparse
import json
import signal
import sys
import time
from pathlib import Path

from .cases import CASES, ON_GPU
from .run import Run
from .settings import BASE, HOST, OURS, PEERS, SETTINGS
from .tables import markdown


def _parsed(words):
    parser = argparse.ArgumentParser("python -m engines", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--engines", nargs="+", choices=SETTINGS, help="those of one run; by default a run for each of the host's own")
    add("--results", type=Path, default=Path("build/engines/results"), help="each run gets a folder in it")
    add("--report", action="store_true", help="print the kept runs, and run nothing")
    add("--rounds", type=int, default=5)
    add("--seconds", type=float, default=1800, help="after which a run gives up on its engines")
    add("--options", type=json.loads, default={}, help="a JSON object of further arguments for the host's engine")
    add("--tiny", action="store_true", help="tiny models and batches, which run on a CPU too")
    arguments = parser.parse_args(words)
    if not arguments.report and not HOST:
        parser.error("this needs vLLM or SGLang; `make bench-engines` installs them")
    if not (arguments.report or arguments.tiny or ON_GPU):
        parser.error("without a CUDA device, only --tiny runs")
    if len(set(arguments.engines or ()) & set(PEERS)) > 1:
        parser.error(f"a run takes one of {' and '.join(PEERS)}")
    return arguments


def main(words=None):
    arguments, engines = _parsed(words), []
    lineups = [arguments.engines] if arguments.engines else [[BASE, peer, OURS] for peer in PEERS]
    for name in () if arguments.report else arguments.cases:
        for lineup in lineups:
            folder = arguments.results / "-".join([time.strftime("%Y%m%d-%H%M%S"), HOST, name])
            run = Run(CASES[name].tiny() if arguments.tiny else CASES[name], lineup, arguments.options, folder)
            run.measure(arguments.rounds, arguments.seconds)
            engines += run.record["engines"].values()
    print(markdown(json.loads(path.read_text()) for path in sorted(arguments.results.glob("*/run.json"))))
    return int(any("failure" in engine for engine in engines))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are stopped
    sys.exit(main())
