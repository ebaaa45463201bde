"""Follows a tutorial as a reader would, in the current folder."""

import re
import shlex
import sys
from pathlib import Path

from typer.testing import CliRunner

from helpers import ROOT
from opweave.cli import app


def blocks(name):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / f"docs/tutorials/{name}.md").read_text())


def follow(name, device, capsys, *, has_its_model=True):
    """Returns the names that its Python leaves. Each line of a `text` block must start one that was printed."""
    names, printed = {}, ""
    for language, code in blocks(name):
        if language == "python" and (file := re.match(r"# (\w+)\.py", code)):
            with Path(f"{file[1]}.py").open("a") as source:
                source.write(code)
        elif language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
        elif language == "sh":
            printed = "".join(_run(line, device) for line in code.splitlines())
        elif has_its_model:
            missing = [line for line in code.splitlines() if f"\n{line}" not in f"\n{printed}"]
            assert not missing, printed
    for module in Path().glob("*.py"):
        sys.modules.pop(module.stem, None)
    return names


def _run(line, device):
    program, *words = shlex.split(line, comments=True)
    assert program == "opweave"
    result = CliRunner().invoke(app, words + ["--device", device] * (words[0] != "explain"), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output
