"""Sweeps as Hydra's manual writes them, and the folders that they ask for."""

import re
import shlex
from pathlib import Path

import pytest
from harness import QUICK, SMALL, InProcess, slow

from rltrain.config.compose import compose
from rltrain.runs.folder import RunFolder
from rltrain.sweeps.jobs import Job

TINY = f"{QUICK} {SMALL['a2c']} env=toy_envs:Counter env.backend=sync total_steps=16"


@pytest.fixture
def planned(cli, monkeypatch):
    """Runs a sweep whose jobs do not train. Returns the config that each folder holds, by its path."""
    pools = []

    class Idle:
        def __init__(self, size, max_minutes):
            pools.append(size)

        def run(self, jobs: list[Job]):
            plan.jobs = jobs
            return 0

    def plan(line):
        plan.result = cli(line)
        assert plan.result.code == 75, plan.result.err
        plan.size = pools[-1]
        return {str(job.folder.path): job.folder.read_config() for job in plan.jobs}

    monkeypatch.setattr("rltrain.sweeps.sweep.Pool", Idle)
    return plan


def seeds(configs):
    return {path: config["seed"] for path, config in configs.items()}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hydra.sweep.dir=s", {"s/seed-3": 3, "s/seed-4": 4}),
        ("run_dir=s/v${seed}", {"s/v3": 3, "s/v4": 4}),
        ("hydra.run.dir=s/${algo.name}/${seed}", {"s/a2c/3": 3, "s/a2c/4": 4}),
        ("run_dir=s/${hydra.job.num}", {"s/0": 3, "s/1": 4}),
        ("hydra.sweep.dir=s/${seed}", {"s/3/seed-3": 3, "s/4/seed-4": 4}),
        ("hydra.sweep.dir=s/${seed} hydra.sweep.subdir=.", {"s/3": 3, "s/4": 4}),
        ("run_dir=s hydra.sweep.subdir=${hydra.job.num}", {"s/0": 3, "s/1": 4}),
        (
            "run_dir=s hydra.sweep.subdir=${hydra.job.override_dirname}/${seed} "
            "hydra.job.config.override_dirname.exclude_keys=[seed,env]",
            {"s/algo=a2c/3": 3, "s/algo=a2c/4": 4},
        ),
    ],
)
def test_jobs_go_where_they_were_asked_to_and_are_found_again(line, expected, planned):
    for _ in range(2):
        assert seeds(planned(f"-m algo=a2c env=toy_envs:Counter seed=3,4 {line}")) == expected
    assert [path.name for path in Path().iterdir()] == ["s"]


def test_jobs_that_share_a_run_dir_go_inside_it(planned):
    configs = planned(f"-m {TINY} seed=3,4 algo.lr=0.1,0.2 run_dir=s/${{seed}}")
    assert list(configs) == [f"s/{seed}/seed-{seed}_lr-{rate}" for seed in (3, 4) for rate in (0.1, 0.2)]


def test_a_number_that_has_shifted_neither_repeats_nor_replaces_a_run(planned):
    line = f"-m {TINY} run_dir=s hydra.sweep.subdir=${{hydra.job.num}}"
    planned(f"{line} seed=3,4")
    assert seeds(planned(f"{line} seed=2,3,4")) == {"s/0_2": 2, "s/0": 3, "s/1": 4}


def test_all_jobs_see_one_time_and_the_advice_names_it(planned):
    line = f"-m {TINY} seed=0,1 algo.lr=0.1,0.2 env.kwargs.stamp=${{now:%f}}"
    configs = planned(f"{line} hydra.sweep.dir=s/${{now:%S-%f}}")
    assert len({config["env"]["kwargs"]["stamp"] for config in configs.values()}) == 1
    (folder,) = Path("s").iterdir()
    assert f"with hydra.sweep.dir={folder}." in planned.result.out


def test_a_file_starts_a_sweep_and_the_command_line_wins_over_its_params(planned):
    params = "{seed: 'range(2)', algo.lr: '0.1,0.2', jobs: 3, env.kwargs.place: '${hydra:runtime.output_dir}'}"
    Path("mine.yaml").write_text(
        f"hydra: {{mode: MULTIRUN, sweep: {{dir: s, subdir: '${{hydra.job.num}}'}}, sweeper: {{params: {params}}}}}"
    )
    configs = planned(f"{TINY} +experiment=mine algo.lr=0.3,0.4")
    found = [(config["seed"], config["algo"]["lr"]) for config in configs.values()]
    assert found == [(0, 0.3), (0, 0.4), (1, 0.3), (1, 0.4)] and planned.size == 3
    assert all(config["env"]["kwargs"]["place"] == str(Path(path).absolute()) for path, config in configs.items())
    planned(f"{TINY} +experiment=mine algo.lr=0.3,0.4 hydra.sweeper.max_batch_size=2")
    assert planned.size == 2


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("+experiment=glob(*,exclude=c)", [1, 2]),
        ("+experiment=choice(c,a)", [3, 1]),
        ("+experiment=a,experiment/b.yaml", [1, 2]),
        ("seed=sort(5,9,7,reverse=true)", [9, 7, 5]),
        ("seed=int(range(1.0,3.0))", [1, 2]),
        ("++seed=float(1,2)", [1, 2]),
        ("hydra.sweeper.params.seed='range(14,${total_steps})'", [14, 15]),
    ],
)
def test_sweep_functions(sweep, expected, planned):
    Path("experiment").mkdir()
    for seed, name in enumerate("abc", 1):
        Path(f"experiment/{name}.yaml").write_text(f"seed: {seed}")
    assert list(seeds(planned(f"-m {TINY} {shlex.quote(sweep)}")).values()) == expected


def test_each_experiment_keeps_its_own_folder(planned):
    for seed, name in enumerate("ab"):
        Path(f"{name}.yaml").write_text(f"seed: {seed}\nrun_dir: out/{name}")
    assert seeds(planned(f"-m {TINY} +experiment=a,b")) == {"out/a": 0, "out/b": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed=0,1 hydra.sweep.subdir=same", "several jobs the folder same"),
        ("+experiment=a,b", "hydra.sweeper is for the whole sweep"),
        ("algo.lr='interval(0.1,0.2)' run_dir=s/${seed}", "study in one folder"),
        ("algo.lr='interval(0.1,0.2)' hydra.sweep.subdir=${seed}", "several jobs the folder 0"),
    ],
)
def test_a_sweep_that_cannot_be_as_asked_is_refused(line, message, cli, in_process):
    for name, values in (("a", "0,1"), ("b", "2,3")):
        Path(f"{name}.yaml").write_text(f"hydra: {{sweeper: {{params: {{seed: '{values}'}}}}}}")
    result = cli(f"-m {TINY} {line}")
    assert result.code == 2 and message in result.err and not [path for path in Path().iterdir() if path.is_dir()]


def test_a_named_folder_that_holds_another_run_is_left_alone(planned, cli):
    line = f"-m {TINY} seed=0,1 run_dir=s/${{seed}}"
    planned(f"{line} algo.gamma=0.5")
    assert "s/0 holds a run with other settings" in cli(f"{line} algo.gamma=0.6").err


def test_a_search_in_a_file_numbers_its_jobs_and_its_winner_is_one_run(cli, in_process):
    Path("mine.yaml").write_text(
        "hydra:\n  mode: MULTIRUN\n  sweep: {dir: s, subdir: '${hydra.job.num}'}\n"
        "  sweeper: {params: {env.kwargs.length: 'shuffle(2,3,4,5)', search.seeds: 1}}"
    )
    assert cli(f"{TINY} +experiment=mine search.trials=2").code == 0
    result = cli(f"{TINY} +experiment=mine search.trials=4")
    assert result.code == 0 and InProcess.ran == ["2", "3"], result.err
    winner = compose(shlex.split(re.search("Best: rltrain (.*)", result.out)[1])).settings
    assert (winner.env.kwargs, winner.run_dir) == ({"length": 5}, None)


@pytest.mark.parametrize("launcher", ["basic", slow("submitit_local")])
def test_a_jobs_process_has_its_variables_and_its_number(launcher, cli):
    Path("sized.py").write_text(
        "import os, toy_envs\n"
        "def make(**unused):\n"
        "    return toy_envs.Counter(length=int(os.environ['LENGTH']) + unused['number'])\n"
    )
    line = f"-m {TINY} env=sized:make hydra.job.env_set.LENGTH=${{seed}} env.kwargs.number=${{hydra:job.num}} run_dir=s"
    if launcher != "basic":  # which then counts the second job as its first
        assert cli(f"{line} 'seed=choice(3)' hydra/launcher={launcher}").code == 0
    result = cli(f"{line} seed=3,6 hydra/launcher={launcher}")
    assert result.code == 0, result.out + result.err
    assert [RunFolder(f"s/seed-{seed}").read_summary()["eval_return"] for seed in (3, 6)] == [3, 7]


def test_jobs_that_differ_only_in_their_variables_keep_their_folders(planned, monkeypatch):
    for name in ("short", "long"):
        Path(f"{name}.yaml").write_text(f"hydra: {{job: {{env_set: {{SIZE: {name}, KEY: '${{oc.env:TOKEN}}'}}}}}}")
    for token, names in [("first-token", "short,long"), ("renewed-token", "short,long"), ("renewed-token", "short")]:
        monkeypatch.setenv("TOKEN", token)
        planned(f"-m {TINY} +experiment={names} run_dir=s")
        assert [job.name for job in planned.jobs] == names.split(",")
    assert not any("-token" in file.read_text() for file in Path("s").rglob("*.*"))


def test_resume_and_eval_name_a_missing_variable(cli, monkeypatch):
    assert cli(f"{TINY} hydra.job.env_set.SIZE=made-up-size run_dir=r").code == 0
    assert "made-up-size" not in Path("r/summary.json").read_text()
    result = cli("resume r total_steps=32")
    assert result.code == 2 and "Export SIZE" in result.err
    assert "Export SIZE" in cli("eval r").out
    monkeypatch.setenv("SIZE", "other")
    assert "SIZE has another value" in cli("resume r total_steps=32").out
    monkeypatch.setenv("SIZE", "made-up-size")
    result = cli("eval r")
    assert result.code == 0 and "SIZE" not in result.out


def test_a_stopped_sweep_names_its_plain_folder(planned):
    line = f"-m {TINY} seed=0,1"
    first = planned(f"{line} 'hydra.sweep.dir=multirun/${{hydra.job.name}}/${{now:%H-%M-%S-%f}}'")
    (folder,) = Path("multirun/rltrain").iterdir()
    assert f"with hydra.sweep.dir={folder}." in planned.result.out
    assert planned(f"{line} hydra.sweep.dir={folder}") == first


def test_a_search_replaces_only_the_winner_that_it_wrote(cli, in_process):
    line = f"-m {TINY} env.kwargs.length=2,3 search.seeds=1 run_dir=s"
    assert "1 trial of 1 seed in" in cli(f"{line} search.trials=1").out
    assert cli(f"{line} search.trials=2").code == 0
    assert [file.name for file in Path("s").glob("best*")] == ["best.yaml"]
    edited = Path("s/best.yaml").read_text().replace("threads: 1", "threads: 3")
    Path("s/best.yaml").write_text(edited)
    assert "+experiment=s/best_2.yaml" in cli(f"{line} search.trials=2").out
    assert Path("s/best.yaml").read_text() == edited
    assert compose(["+experiment=s/best_2.yaml"]).settings.env.kwargs == {"length": 3}
