"""Installed outside the checkout, opweave finds its templates and its tuning tables, and runs."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from helpers import ROOT


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_and_run(cpu, source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    for folder in ("dsl", "templates", "examples/gallery", "generated/tuning"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", cwd=project)  # the wheel is built from the sdist
        (requirement,) = (project / "dist").glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test"],
        ):
            run("git", *words, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        requirement,
        cwd=tmp_path,
    )
    shutil.rmtree(project)

    where = "from opweave.shipped import shipped; print(shipped('templates'))"
    assert run(sys.executable, "-c", where, cwd=tmp_path, PYTHONPATH=str(site)).startswith(str(site))
    (installed,) = distributions(path=[str(site)])
    loaded = {point.group: point.load().__name__ for point in installed.entry_points}  # with no host installed
    assert loaded["vllm.general_plugins"] == loaded["sglang.srt.plugins"] == "register"
    command = site / "bin/opweave", "run", "add_lora", "T=40", "K=256", "N=96", "--device", "cpu"
    assert "add_lora is right" in run(*command, cwd=tmp_path, PYTHONPATH=str(site))
    explained = run(site / "bin/opweave", "explain", "add_lora", "slices=4096", cwd=tmp_path, PYTHONPATH=str(site))
    assert f"chosen by the tuning table {site}" in explained
