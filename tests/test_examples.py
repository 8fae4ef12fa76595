"""The examples work from a built wheel, with its public names alone."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from harness import QUICK, ROOT, SMALL, Parts, rows, summary
from hatchling.builders.wheel import WheelBuilder
from test_public_names import PUBLIC

EXAMPLES = ROOT / "examples"
SIZE = f"{QUICK} algo.horizon=8 env.num_envs=2 algo.epochs=1 total_steps=64 eval.episodes=1"
LINES = {
    "rnd": f"algo=rnd env=maze:Maze {SIZE}",
    "fourier": f"algo=ppo env=CartPole network=fourier:FourierFeatures {SIZE}",
    "curriculum": f"algo=ppo env=maze:Maze callbacks.c._target_=curriculum:StartFurtherBack {SIZE}",
}


def run_installed(lines):
    """One after another, in one process."""
    code = (
        "import rltrain, sys\nfrom rltrain.cli.main import dispatch\nassert '/installed/' in rltrain.__file__\n"
        "for line in sys.argv[1:]: dispatch(line.split())"
    )
    variables = os.environ | {"PYTHONPATH": str(Path("installed").resolve())}
    return subprocess.check_output([sys.executable, "-P", "-c", code, *lines], env=variables, text=True)


def test_they_run_from_a_wheel_and_resume_exactly_in_a_sweep_of_two_jobs():
    zipfile.ZipFile(next(WheelBuilder(str(ROOT)).build(directory=".", versions=["standard"]))).extractall("installed")
    shutil.copytree(EXAMPLES, ".", dirs_exist_ok=True)
    first = [f"{line} run_dir={name}{end}" for name, line in LINES.items() for end in ("", "_2 stop_at_step=32")]
    output = run_installed(first)
    output += run_installed([*(f"resume {name}_2" for name in LINES), f"-m {LINES['rnd']} seed=0,1 jobs=2 run_dir=s"])
    assert output.count("Continuing from step 32.") == 3 and "warning" not in output, output
    for name in LINES:
        assert summary(f"{name}_2")["weights_sha256"] == summary(name)["weights_sha256"] is not None
    assert summary("s/seed-0")["weights_sha256"] == summary("rnd")["weights_sha256"]
    assert rows("curriculum")[-1]["curriculum/distance"] > 1


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_they_use_only_public_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    used = {f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names}
    used |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names} - {"rltrain"}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used |= {f"rltrain.{node.attr}" for node in attributes if ast.unparse(node.value) == "rltrain"}
    assert {name for name in used if name.startswith("rltrain")} <= PUBLIC.keys()
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.value for node in nodes if isinstance(node, ast.Constant)}  # buffers
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    inherited = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "super()", "run")} - own
    others = {*dir(torch.nn.Module), "np_random"}
    assert inherited - others <= {name.rpartition(".")[2] for name in PUBLIC}


@pytest.fixture
def rnd(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return Parts(f"{SMALL['ppo']} algo.kind=rnd:RND algo.bonus_gamma=0.5 env=toy_envs:Counter algo.lr=0.003")


def test_rnd_sums_its_bonus_across_rollouts_and_the_ends_of_episodes(rnd):
    from rnd import endless_advantage

    sums = [rnd.algorithm.discounted_sums(torch.ones(steps, 1)).flatten().tolist() for steps in (2, 1)]
    assert sums == [[1, 1.5], [1.75]]
    assert endless_advantage(torch.ones(3), torch.zeros(4), 0.5, 1).tolist() == [1.75, 1.5, 1]
    assert endless_advantage(torch.ones(2), torch.tensor([1.0, 2, 8]), 0.5, 0.5).tolist() == [1.75, 3]


@torch.no_grad()
def test_rnds_bonus_falls_on_states_that_it_has_seen_and_not_on_others(rnd):
    algorithm = rnd.algorithm
    target = [each.clone() for each in algorithm.target.parameters()]
    rnd.iterate()

    def errors():
        return algorithm.prediction_error(algorithm.whiten({"observation": torch.tensor([[[2.0]], [[-9.0]]])}))

    before = errors()
    rnd.iterate(15)
    seen, new = (errors() / before).flatten()
    assert seen < 0.01 and new > 0.1 and all(map(torch.equal, target, algorithm.target.parameters()))
    assert {episode.returns[0] for episode in rnd.collector.episodes} == {3}
