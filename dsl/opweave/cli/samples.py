"""`generated/`: a sample for each family of ops and each schedule, and for each target the header that they share."""

from pathlib import Path

from ..bench.gallery_workload import specs
from ..codegen import module
from ..codegen.target import TARGETS, Target
from ..errors import OpweaveError
from ..ops.built_in import BUILT_IN
from ..runtime.op import program_for
from ..testing import Case
from .common import sizes_text

_SUFFIXES = {"cuda": ".cu", "sycl": ".cpp"}
_HEADER = "opweave.h"
SAMPLES: dict[str, dict[str, int]] = {
    "add_lora": {},  # stream
    "sgmv_shrink": {"T": 8192},  # a grouping, and tiled
    "lora_linear": {},  # warpgroups, with a side sum
    "linear_int4": {},  # warpgroups that decode
    "fp8_linear": {},
    "quantize_fp8_groups": {},  # teams of loops
    "hash_codes": {},  # loops with private temps
    "cached_attention": {},  # chain
    "bucket_sums": {"Q": 2048, "K": 2048},  # scatter and gather
    "grown_cache": {},  # a map
    "experts": {"T": 4096},  # warpgroups by key, with twins
    # These are the gallery's.
    "cumsum": {},  # steps, as a scan
    "selective_scan": {},  # steps in order, with a vector of states
    "router": {},  # top_k
}


def notes_on(case: Case) -> list[str]:
    runtime = ", ".join(symbol.name for symbol in case.op._spec.sizes if symbol.runtime)
    planned = f"Planned for {sizes_text(case)}." + f" It is right for any {runtime}." * bool(runtime)
    return ["", *case.op._spec.doc.splitlines(), planned]


def keep_samples(folder: Path, only_check: bool) -> None:
    targets = TARGETS["sm_90a"], TARGETS["xpu"]
    wanted = {folder / target.dialect / name: source for target in targets for name, source in _files(target).items()}
    stale = [path for path, source in wanted.items() if not path.is_file() or path.read_text() != source]
    if only_check and stale:
        raise OpweaveError(f"not current: {', '.join(map(str, stale))}. Run `opweave gen --samples`")
    for path in stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(wanted[path])
    print(f"{len(targets) * len(SAMPLES)} samples in {folder} are current")


def _files(target: Target) -> dict[str, str]:
    cases = {name: Case(BUILT_IN.get(name) or specs()[name], **sizes) for name, sizes in SAMPLES.items()}
    programs = {name: program_for(case.op, case.arguments("meta"), target) for name, case in cases.items()}
    files = {
        name + _SUFFIXES[target.dialect]: program.source(notes_on(cases[name]), header=_HEADER)
        for name, program in programs.items()
    }
    kernels = [kernel for program in programs.values() for kernel in program.sources]
    return files | {_HEADER: module.render_header(target, kernels)}
