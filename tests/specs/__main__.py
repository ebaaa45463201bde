"""`make fuzz-specs`: rounds of generated specs, each round in a process of its own, since a kernel may crash one."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

_ROUND = 100


def run_round(options, seed):
    """The outcome for each source, and the report of a failure."""
    with tempfile.TemporaryDirectory() as folder:
        journal = Path(folder, "journal")
        given = options.device, seed, _ROUND, options.shrink, str(journal)
        code = f"from specs.search import search; search(*{given}, forms={('gradients',) * options.gradients})"
        settings = {"OMP_NUM_THREADS": "1", "OPWEAVE_CACHE_DIR": folder}
        run = subprocess.run(
            [sys.executable, "-c", code], env=settings | dict(os.environ), capture_output=True, text=True
        )
        entries = [json.loads(line) for line in journal.read_text().splitlines()] if journal.exists() else []
    report = run.stderr[-8000:]
    if "To see it again" not in run.stderr:
        report += f"\nThe process ended with status {run.returncode}, in:\n{entries[-1]['trial'] if entries else ''}"
    return {entry["source"]: entry["seen"] for entry in entries if "seen" in entry}, run.returncode and report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--specs", type=int, default=sys.maxsize, help="stop once so many different specs have passed")
    parser.add_argument("--minutes", type=float, default=10, help="start no round after this")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--gradients", action="store_true", help="check each spec's derived backward, on the CPU")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the first round")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--no-shrink", dest="shrink", action="store_false")
    parser.add_argument("--keep-going", action="store_true", help="go on after a failure")
    options = parser.parse_args()

    outcomes, failures, running = {}, 0, {}
    seed, end = options.seed, time.monotonic() + 60 * options.minutes
    with ThreadPoolExecutor(options.jobs) as pool:
        while True:
            seen = Counter(what for one in outcomes.values() for what in one)
            goes_on = seen["passed"] < options.specs and time.monotonic() < end and (options.keep_going or not failures)
            while goes_on and len(running) < options.jobs:
                running[pool.submit(run_round, options, seed)], seed = seed, seed + 1
            print(
                f"{failures} failed; {', '.join(f'{count} {what}' for what, count in sorted(seen.items()))}", flush=True
            )
            if not running:
                return bool(failures)
            for job in wait(running, return_when=FIRST_COMPLETED).done:
                (found, report), number = job.result(), running.pop(job)
                outcomes |= {source: one for source, one in found.items() if "passed" not in outcomes.get(source, ())}
                if report:
                    failures += 1
                    print(f"The round with seed {number} failed:\n{report}", flush=True)


sys.exit(main())
