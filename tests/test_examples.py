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
    "rrd": f"algo=rrd env=rrd:DelayedParking env.max_episode_steps=5 {SIZE}",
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
    output += run_installed([*(f"resume {name}_2" for name in LINES), f"-m {LINES['rrd']} seed=0,1 jobs=2 run_dir=s"])
    assert output.count("Continuing from step 32.") == 3 and "warning" not in output, output
    for name in LINES:
        assert summary(f"{name}_2")["weights_sha256"] == summary(name)["weights_sha256"] is not None
    assert summary("s/seed-0")["weights_sha256"] == summary("rrd")["weights_sha256"]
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
    others = {*dir(torch.nn.Module), "np_random", "_was_dead_step", "_accumulate_rewards"}
    assert inherited - others <= {name.rpartition(".")[2] for name in PUBLIC}


@pytest.fixture
def rrd(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return Parts(f"{SMALL['ppo']} preset=plain algo.kind=rrd:RRD env=rrd:DelayedParking algo.sampled_steps=900")


def test_rrd_keeps_a_uniform_sample_and_the_mean_reward_of_each_episode(rrd):
    algorithm = rrd.algorithm
    for step, reward in enumerate([0, 0, 6, 0, 1]):
        algorithm.record(torch.full((1, 1, 5), float(step)), torch.tensor([[reward]]), torch.tensor([[reward > 0]]))
    assert algorithm.mean_rewards.tolist() == [0, 2, 0.5]
    first, second = (sample[:, 0].long().bincount().tolist() for sample in algorithm.samples[1:])
    assert first == pytest.approx([300] * 3, abs=50) and second == pytest.approx([0, 0, 0, 450, 450], abs=50)


def test_the_mirror_is_a_symmetry_of_its_env(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from mirror import Parking, left_right

    env, mirrored = Parking(), Parking()
    env.reset(seed=0), mirrored.reset(seed=0)
    mirrored.left, mirrored.heading = -env.left, -env.heading
    for action in torch.rand(10, 2):
        observation, reward, *_ = env.step(action.numpy())
        expected, mirrored_action = left_right(torch.tensor(observation), action)
        found, mirrored_reward, *_ = mirrored.step(mirrored_action.numpy())
        assert [*found, mirrored_reward] == pytest.approx([*expected.tolist(), reward])
