"""`make build-xpu`: builds the built-in ops for Intel GPUs with ocloc, and fails if a main kernel spills."""

import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from os import cpu_count
from pathlib import Path

from opweave.codegen.target import TARGETS, intel_registers
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.op import program_for
from opweave.runtime.spirv import LARGE_REGISTER_FILE, compile_sycl
from opweave.testing import Case

DEVICES = {"pvc": 16, "dg2-g10": 8}  # with their least sub-groups


def main_kernel(case, device):
    """The one with the longest estimate: its config and its source."""
    target = replace(TARGETS["xpu"], registers=intel_registers(DEVICES[device]))
    program = program_for(case.op, case.arguments("meta"), target)
    kernel = max(program.kernels, key=lambda kernel: kernel.microseconds)
    return f"{kernel.schedule} {kernel.config}", replace(program, kernels=(kernel,)).source()


def spilled_bytes(source, device):
    """Of a sub-group."""
    (module,) = compile_sycl(source)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(module)
        command = f"ocloc compile -spirv_input -file kernel.spv -device {device} --format zebin -out_dir out"
        run = subprocess.run(
            [*command.split(), "-options", LARGE_REGISTER_FILE], cwd=folder, capture_output=True, text=True
        )
        if run.returncode:
            raise RuntimeError(f"ocloc failed for {device}:\n{run.stdout}{run.stderr}")
        (binary,) = Path(folder, "out").glob("*.bin")
        return sum(map(int, re.findall(rb"type: +scratch\s+usage: +\w+\s+size: +(\d+)", binary.read_bytes())))


def cases(names):
    for name in names:
        rows = next(size.name for size in BUILT_IN[name]._spec.sizes if size.runtime and size.name in "TSQK")
        ragged = {one.name: "given" for one in BUILT_IN[name]._spec.parameters if one.name == "cu_seqlens_q"}
        yield from ((Case(BUILT_IN[name], **{rows: count}, **ragged), count) for count in (8, 1024))


def main(names):
    if not shutil.which("ocloc"):
        return "ocloc was not found. Debian 12 has it in intel-opencl-icd."
    jobs = [(case, rows, device, *main_kernel(case, device)) for case, rows in cases(names) for device in DEVICES]
    failures = 0
    with ThreadPoolExecutor(cpu_count()) as pool:
        for (case, rows, device, config, _), spilled in zip(
            jobs, pool.map(lambda job: spilled_bytes(job[4], job[2]), jobs)
        ):
            failures += spilled > 0
            print(f"{case.op.__name__}, {rows} rows, {device}: {spilled or 'no'} bytes spilled by {config}", flush=True)
    return f"{failures} of {len(jobs)} kernels spill" if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or BUILT_IN))
