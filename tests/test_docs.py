"""The docs' commands and examples work."""

import ast
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from harness import QUICK, ROOT, rows, summary
from hydra.types import RunMode
from recipes import ALGORITHMS

from rltrain.algorithms import on_policy
from rltrain.cli import COMMANDS
from rltrain.config.compose import create_hydra
from rltrain.config.composer.job_request import request_from
from rltrain.config.composer.loader import PRIMARY
from rltrain.config.overrides import protect_paths

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
HOW_TOS = sorted((ROOT / "docs" / "how-to").glob("*.md"))
ARCHITECTURE = "docs/explanation/architecture.md"
SMALL_SIZE = f"{QUICK} algo.horizon=4 env.num_envs=2 algo.batch_size=8 total_steps=16 eval.max_steps=5"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    return [line for block in blocks(page, "sh") for line in re.findall(r"(?m)(?:^|[ /])rltrain (.*)", block)]


def save_files(page):
    """The examples, and each block of the page that begins with a file's name."""
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    for block in blocks(page, "(?:python|yaml)"):
        if named := re.match(r"# (\S+\.(py|yaml))\n", block):
            Path(named[1]).write_text(block)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_every_command_composes(page, cli):
    save_files(page)
    save_files("docs/how-to/algorithm.md")
    for line in commands(page):
        arguments = shlex.split(line, comments=True)
        if "--help" in arguments or (arguments[0] in COMMANDS and arguments[0] != "check"):
            options = [re.sub(r"(?<=kwargs\.).*|=.*", "", each) for each in arguments if "=" in each]
            assert all(option in cli(f"{arguments[0]} --help").out for option in options), line
            continue
        overrides = protect_paths([each for each in arguments if "=" in each], "-m" in arguments)
        mode = RunMode.MULTIRUN if "-m" in arguments else RunMode.RUN
        cfg = create_hydra().config_loader.load_configuration(PRIMARY, overrides, mode)
        name = request_from(cfg, cfg.hydra).settings.env.name
        assert name.lower() in line.lower().replace("/", "-"), line


@pytest.mark.parametrize("page", HOW_TOS, ids=lambda page: page.name)
def test_a_how_to_runs_at_a_small_size(page, cli, in_process):
    """But for what needs a GPU, Slurm or torchrun, or the saved model that test_from_sb3.py makes."""
    save_files(page)
    lines = [line for block in blocks(page, "sh") for line in re.findall(r"(?m)^rltrain (.*)", block)]
    lines = [line for line in lines if not re.search("device=cuda|submitit|sb3_model", line)]
    assert lines
    for script in re.findall(r"(?m)^python (make_\w+\.py)$", page.read_text()):
        runpy.run_path(script)
    for line in lines:
        size = SMALL_SIZE * ("algo=" in line) + " search.trials=2 search.seeds=1" * ("search." in line)
        size = size.replace("eval.episodes=2", "eval.episodes=1 search.prune=false" if "search." in line else "")
        size += " env.max_episode_steps=4" * line.startswith("-m")  # so that a report finds training episodes
        size = "compile=false" if line.startswith("check algo") else size
        result = cli(f"{line} {size}")
        assert result.code == 0, f"{line}\n{result.out}{result.err}"


def test_the_generated_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "tools" / "reference.py"))
    stale = [page.name for page in PAGES if script["updated"](page.read_text()) != page.read_text()]
    assert script["COMPLETION_KEYS"].read_text() == script["completion_keys"](), "run python scripts/tools/reference.py"
    assert stale == [], "run python scripts/tools/reference.py"


def test_an_algorithms_help_has_its_own_defaults_and_inherited_descriptions(cli):
    assert re.search(r"algo.lr +0.0007 +The learning rate", cli("algo=a2c --help").out)
    save_files("docs/how-to/algorithm.md")
    assert re.search(r"algo.aux_coef +0.3", cli("--help algo=mine").out)
    assert "Did you mean ppo" in cli("algo=pp0 --help").err


def test_every_tag_in_the_source_has_an_entry():
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    tags = {text for text in texts if re.fullmatch(r"(loss|train|time|episode|eval)/\w+", text)}
    keys = {key for algo in ALGORITHMS.values() for key, _ in algo}
    tags |= {f"train/{key.removesuffix('_schedule')}" for key in keys if key.endswith("_schedule")}
    page = (ROOT / "docs" / "reference" / "logs.md").read_text()
    assert len(tags) > 40 and [tag for tag in tags if f"`{tag}`" not in page] == []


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
    for line in commands("docs/how-to/simulator.md")[:4]:
        result = cli(f"{line} {small * line.startswith('algo=')}")
        assert result.code == 0 and "warning" not in result.out, line
    assert summary("runs/puck")["score"] > 0.9 and rows("runs/puck")[0]["env/radius"] == 0.5
    assert "observation.policy" in result.out and "observation.critic" not in result.out


def test_an_algorithm_is_one_file_and_one_yaml(cli, monkeypatch):
    Path("mine/algo").mkdir(parents=True)
    Path("mine/awr.py").write_text(blocks(ARCHITECTURE, "python")[0])
    Path("mine/algo/awr.yaml").write_text(blocks(ARCHITECTURE, "yaml")[0])
    monkeypatch.setattr(on_policy, "__path__", [*on_policy.__path__, str(Path("mine").resolve())])
    line = f"--config-dir mine {QUICK} algo=awr env=toy_envs:Match algo.horizon=8 algo.lr=3e-3 total_steps=1500"
    assert cli(f"{line} eval.episodes=20 run_dir=r").code == 0 and summary("r")["eval_return"] == 1


def test_the_python_example():
    names = {}
    exec(blocks("docs/how-to/python.md", "python")[0].replace("2e4", '1, "algo.horizon": 4'), names)
    assert names["actions"].shape == (8,) and isinstance(names["value"], float)


def test_the_own_loss_term_has_a_yaml_and_the_callback_is_the_example(cli):
    save_files("docs/how-to/algorithm.md")
    result = cli(f"{QUICK} algo=mine env=CartPole algo.horizon=4 total_steps=1 run_dir=r")
    assert "preset ppo/" in result.out and rows("r")[0]["loss/aux"] > 0
    callback = blocks("docs/how-to/python.md", "python")[1]
    assert [line for line in callback.splitlines() if line not in Path("curriculum.py").read_text().splitlines()] == []
