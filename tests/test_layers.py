"""Imports point one way, in the order that docs/architecture.md gives."""

import re
import subprocess
import sys

from harness import ROOT

LAYERS = [
    "cli",
    "sweeps",
    "export",
    "analysis",
    "policy",
    "training",
    "runs",
    "config",
    "algorithms",
    "replay",
    "networks",
    "learning",
    "envs",
]


def test_no_package_imports_one_above_it():
    source, upward = ROOT / "src" / "rltrain", []
    for file in source.rglob("*.py"):
        package = file.relative_to(source).parts[0].removesuffix(".py")
        if not package.startswith("__"):
            above = LAYERS[: LAYERS.index(package)] if package in LAYERS else LAYERS
            upward += [
                (file.name, name) for name in re.findall(r"from rltrain\.(\w+)", file.read_text()) if name in above
            ]
    assert upward == []


def test_a_trained_policy_opens_without_hydra():
    run = ROOT / "tests" / "stored_runs" / "format_1" / "ppo"
    code = f"import rltrain, sys; rltrain.load({str(run)!r}); print('hydra' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
