"""The docs' commands and examples work."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import QUICK, ROOT, rows, summary, train
from hydra.types import RunMode

from rltrain import algorithms
from rltrain.cli import COMMANDS
from rltrain.config.compose import create_hydra
from rltrain.config.loader import PRIMARY, request_from
from rltrain.config.overrides import protect_paths

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in re.findall(r"(?m)(?:^|[ /])rltrain (.*)", block)]


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in commands(page)}))
def test_every_command_composes(line, cli):
    Path("my_ppo.py").write_text(blocks("docs/own-code.md", "python")[0])
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    arguments = shlex.split(line, comments=True)
    if arguments[0] in COMMANDS and arguments[0] != "check":
        options = [each.partition("=")[0] for each in arguments if "=" in each]
        assert all(option in cli(f"{arguments[0]} --help").out for option in options)
        return
    overrides = protect_paths([each for each in arguments if "=" in each], "-m" in arguments)
    mode = RunMode.MULTIRUN if "-m" in arguments else RunMode.RUN
    cfg = create_hydra().config_loader.load_configuration(PRIMARY, overrides, mode)
    assert request_from(cfg, cfg.hydra).settings.env.name.lower() in line.lower().replace("/", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_tutorial_at_a_small_size(cli, capsys, in_process):
    env, deployment = blocks("docs/tutorial.md", "python")
    Path("my_arm.py").write_text(env)
    for line in commands("docs/tutorial.md"):
        small = line.replace("e5", "e2") + f" {QUICK} algo.horizon=4 algo.epochs=1" * ("algo=" in line)
        result = cli(small)
        assert result.code == 0 and "warning" not in result.out, small
    assert summary("runs/arm")["steps"] == 256 and "algo.gamma=0.9" in Path("report/groups.csv").read_text()
    exec(deployment, {})
    assert "distance to the target" in capsys.readouterr().out


@pytest.mark.slow
def test_the_simulators_page_learns_its_example(cli):
    shutil.copy(ROOT / "examples" / "puck.py", ".")
    small = "threads=1 compile=false env.num_envs=128 algo.batch_size=768 total_steps=6e4 eval.every=3e4"
    for line in commands("docs/simulators.md")[:4]:
        result = cli(f"{line} {small * line.startswith('algo=')}")
        assert result.code == 0 and "warning" not in result.out, line
    assert summary("runs/puck")["score"] > 0.9 and rows("runs/puck")[0]["env/radius"] == 0.5
    assert "observation.policy" in result.out and "observation.critic" not in result.out


def test_an_algorithm_is_one_file_and_one_yaml(cli, monkeypatch):
    Path("mine/algo").mkdir(parents=True)
    Path("mine/awr.py").write_text(blocks("docs/architecture.md", "python")[0])
    Path("mine/algo/awr.yaml").write_text(blocks("docs/architecture.md", "yaml")[0])
    monkeypatch.setattr(algorithms, "__path__", [*algorithms.__path__, str(Path("mine").resolve())])
    line = f"--config-dir mine {QUICK} algo=awr env=toy_envs:Match algo.horizon=8 algo.lr=3e-3 total_steps=1500"
    assert cli(f"{line} eval.episodes=20 run_dir=r").code == 0 and summary("r")["eval_return"] == 1


def test_the_experiment_and_python_examples(cli):
    Path("hopper.yaml").write_text(blocks("docs/configuration.md", "yaml")[0])
    assert "kind: sac" in cli("+experiment=hopper.yaml --cfg job").out
    Path("my_nets.py").write_text("import torch\n" + blocks("docs/configuration.md", "python")[0])
    assert train("network=my_nets:Encoder +network.kwargs.width=32 total_steps=1")["status"] == "finished"
    names = {}
    exec(blocks("docs/own-code.md", "python")[-1].replace("2e4", '1, "algo.horizon": 4'), names)
    assert names["actions"].shape == (8,) and isinstance(names["value"], float)


def test_the_own_loss_term_has_a_yaml_and_the_callback_is_the_example(cli):
    algorithm, callback, _ = blocks("docs/own-code.md", "python")
    Path("my_ppo.py").write_text(algorithm)
    Path("algo").mkdir()
    Path("algo/mine.yaml").write_text(blocks("docs/own-code.md", "yaml")[0])
    result = cli(f"{QUICK} algo=mine env=CartPole algo.horizon=4 total_steps=1 run_dir=r")
    assert "preset ppo/" in result.out and rows("r")[0]["loss/aux"] > 0
    example = (ROOT / "examples" / "curriculum.py").read_text().splitlines()
    assert [line for line in callback.splitlines() if line not in example] == []
