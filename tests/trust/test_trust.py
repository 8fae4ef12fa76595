"""Someone else's run calls nothing but what rltrain ships, and the user's own runs need no extra step."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import minari
import pytest
import yaml
from harness import COMMAND, QUICK, SMALL, read_checkpoint, settings, summary, train

import rltrain
from rltrain.checkpoint.archive import write_archive
from rltrain.config.keys import ABSENT, assign
from rltrain.config.stored import read_settings
from rltrain.runs.folder import RunFolder
from rltrain.sweeps.search.study import open_study
from rltrain.trust.approvals import Action, approve, require_approval

PPO = f"{SMALL['ppo']} preset=plain env.backend=sync eval.max_steps=20"
MARKER = "from pathlib import Path\nPath('RAN').touch()\n"
OWN_ENV = """
from pathlib import Path
from gymnasium.envs.classic_control import CartPoleEnv
import rltrain

class Pole(CartPoleEnv):
    def __init__(self, notes=None):
        super().__init__()
        if notes:
            Path(notes).touch()

    def write(self, name):
        Path(name).touch()

class Writes(rltrain.Callback):
    def on_rollout(self, run, rollout):
        run.envs.call("write", "mine.txt")
"""


@pytest.fixture(autouse=True)
def loose_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("marker.py").write_text(MARKER)
    Path("poles.py").write_text(OWN_ENV)
    yield
    for name in ("marker", "poles"):
        sys.modules.pop(name, None)


@contextmanager
def as_a_stranger():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", tempfile.mkdtemp(dir=os.environ["XDG_STATE_HOME"]))
        yield


def their_run(line="", folder="theirs"):
    with as_a_stranger():
        train(f"{PPO} total_steps=16 {line} run_dir={folder}")


def edit_config(changes, folder="theirs"):
    values = yaml.safe_load((path := Path(folder, "config.yaml")).read_text())
    for key, value in changes.items():
        assign(values, key, value)
    path.write_text(yaml.safe_dump(values, sort_keys=False))


def edit_checkpoints(changes, folder="theirs"):
    for path in Path(folder).glob("checkpoints/step_*"):
        tree = read_checkpoint(path)
        for key, value in changes.items():
            assign(tree, key, value)
        write_archive(path, tree)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(result, named):
    assert result.code == 2 and len(result.err.splitlines()) == 1, result
    assert named in result.err and "trust=true" in result.err
    assert not Path("RAN").exists()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"env.id": "marker:make"}, "marker:make"),
        ({"env.id": "marker:CartPole-v1"}, "marker:CartPole-v1"),
        ({"env.id": "rltrain.runs.folder:create_unique_folder"}, "create_unique_folder"),
        ({"env.kwargs.entry_point": "marker:make"}, "entry_point=marker:make"),
        ({"eval.kwargs.inner": [{"_target_": "marker"}]}, "_target_"),
        ({"env.kwargs.log_dir": "../elsewhere"}, "../elsewhere"),
        ({"env.kwargs.render_mode": "${oc.env:HOME}"}, "${oc.env:HOME}"),
        ({"network.kwargs.unused": "${oc.env:HOME}"}, "HOME"),
        ({"wrappers.normalize_observation": {"_target_": "marker.wrap", "only": "train"}}, "marker.wrap"),
        ({"wrappers.film": {"_target_": "gymnasium.wrappers.RecordVideo", "video_folder": "RAN"}}, "RecordVideo"),
        ({"algo.kind": "marker:Algorithm"}, "marker:Algorithm"),
        ({"network.encoder": "marker:Encoder"}, "marker:Encoder"),
        ({"callbacks.c": {"_target_": "marker:Callback"}}, "marker:Callback"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_command_runs_what_a_strangers_settings_name(changes, named, cli):
    their_run()
    edit_checkpoints({f"config.{key}": value for key, value in changes.items()})
    if "callbacks.c" in changes:  # which only training builds
        assert cli("eval theirs").code == 0
    else:
        assert_refused(cli("eval theirs"), named)
    edit_config(changes)
    before = files("theirs")
    assert_refused(cli("resume theirs total_steps=32"), named)
    with pytest.raises(ValueError, match="trust=true"):
        train("run_dir=theirs total_steps=32")
    assert_refused(cli("+experiment=theirs/config.yaml run_dir=again"), named)
    assert cli("status theirs").code == 0
    assert files("theirs") == before
    assert train(f"{PPO} total_steps=16 init_from=theirs run_dir=mine")["status"] == "finished"
    assert not Path("RAN").exists()


def test_a_strangers_run_of_what_rltrain_ships_needs_no_trust_and_stays_in_its_folder(cli):
    their_run("env=FrozenLake env.kwargs.map_name=8x8 env.kwargs.is_slippery=false wrappers.clip_reward.limit=2")
    edit_config({"run_dir": "RAN"})
    Path("theirs/config.yaml.partial").symlink_to("../RAN")
    assert [cli(line).code for line in ("resume theirs total_steps=32", "eval theirs")] == [0, 0]
    assert not Path("RAN").exists()


def test_a_resume_checks_the_checkpoints_own_settings_too(cli):
    train(f"{PPO} env=poles:Pole total_steps=16 run_dir=r")
    edit_checkpoints({"config.env.kwargs.notes": "RAN"}, "r")
    assert_refused(cli("resume r total_steps=32"), "notes=RAN")


def test_a_variable_outside_the_arguments_is_never_resolved(cli):
    their_run()
    edit_config({"env.name": "${oc.env:HOME}"})
    result = cli("resume theirs total_steps=32 trust=true")
    assert result.code == 2 and "is not resolved" in result.err


@pytest.mark.parametrize("trusting", ["resume theirs trust=true", "run_dir=theirs trust=true", None])
def test_trust_is_remembered_for_those_arguments_only(trusting, cli):
    their_run("env=poles:Pole env.kwargs.notes=fine")
    assert_refused(cli("eval theirs"), "poles:Pole as its env with notes=fine")
    assert cli(trusting).code == 0 if trusting else rltrain.train("run_dir=theirs", trust=True)
    assert cli("eval theirs").code == 0
    edit_config({"env.kwargs.notes": "RAN"})
    assert_refused(cli("resume theirs total_steps=32"), "notes=RAN")


def test_the_same_command_continues_a_run_that_nothing_remembers(cli, in_process):
    for line in (f"{QUICK} {PPO} env=poles:Pole run_dir=run", f"-m {QUICK} {PPO} env=poles:Pole seed=0,1 run_dir=grid"):
        with as_a_stranger():
            assert cli(f"{line} total_steps=16").code == 0
        with as_a_stranger():
            assert cli(f"{line} total_steps=32").code == 0
    assert summary("run")["steps"] == summary("grid/seed-1")["steps"] == 32


def enter(folder, monkeypatch):
    """As a new process in that folder would."""
    sys.path[:] = [each for each in sys.path if each != os.getcwd()]
    sys.modules.pop("poles", None)
    monkeypatch.chdir(folder)


def test_own_code_may_be_edited_or_moved_but_a_namesake_is_not_it(cli, monkeypatch, tmp_path_factory):
    Path("poles.py").write_text(f"import toy_envs\n{OWN_ENV}\ndef later():\n    import helper\n")
    train(f"{PPO} env=poles:Pole total_steps=16 run_dir=r")
    shutil.move("r", "moved")
    with Path("poles.py").open("a") as file:
        file.write("EDITED = True\n")
    assert [cli(line).code for line in ("eval moved", "resume moved total_steps=32")] == [0, 0]

    copies = [shutil.copytree(".", tmp_path_factory.mktemp("copy") / "project") for _ in range(4)]
    enter(copies[0], monkeypatch)
    assert cli("eval moved").code == 0
    for copy, name in zip(copies[1:], ("poles.py", "helper.py", "poles/__init__.py")):
        enter(copy, monkeypatch)
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(MARKER)
        assert_refused(cli("eval moved"), "poles:Pole")


def test_an_env_that_the_script_registered_gets_no_text_from_a_stranger(cli, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Loose-v0", "poles:Pole")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    their_run("env=Loose-v0")
    assert cli("eval theirs").code == 0
    edit_checkpoints({"config.env.kwargs.notes": "RAN"})
    assert_refused(cli("eval theirs"), "notes=RAN")


def test_a_checkpoint_cannot_choose_which_methods_of_the_env_a_resume_calls(cli):
    train(f"{PPO} env=poles:Pole callbacks.w._target_=poles:Writes total_steps=16 run_dir=r")
    assert cli("resume r total_steps=32").code == 0
    edit_checkpoints({"ranks.0.collector.envs.0.earlier_calls": [("write", ("./RAN",), {})]}, "r")
    assert_refused(cli("resume r total_steps=48"), "write(./RAN)")


@pytest.mark.parametrize(
    ("link", "command"),
    [("train.log", "resume"), ("events.out.tfevents.1.rltrain", "resume"), ("trackers", "resume"), ("eval", "eval")],
)
def test_a_link_cannot_lead_a_write_out_of_the_folder(link, command, cli):
    their_run()
    Path("theirs", link).unlink(missing_ok=True)
    Path("theirs", link).symlink_to("../RAN")
    assert_refused(cli(f"{command} theirs" + " total_steps=32" * (command == "resume")), f"its link {link}")


def test_a_strangers_run_is_sent_to_no_tracker(cli):
    their_run()
    edit_config({"log.trackers": ["wandb"]})
    Path("theirs/trackers").mkdir()
    Path("theirs/trackers/wandb.json").write_text('{"id": "abc", "project": "theirs"}')
    assert_refused(cli("resume theirs total_steps=32"), "wandb")
    assert cli("resume theirs total_steps=32 log.trackers=[]").code == 0
    assert os.listdir("theirs/trackers") == ["wandb.json"]


def test_a_dataset_cannot_name_an_env_to_build(cli):
    Path("theirs/data").mkdir(parents=True)
    spec = gym.envs.registration.EnvSpec("Any-v0", "marker:make").to_json()
    metadata = {"env_spec": spec, "data_format": "hdf5", "minari_version": minari.__version__}
    Path("theirs/data/metadata.json").write_text(json.dumps(metadata))
    sys.path.append(os.getcwd())
    line = f"{QUICK} algo=bc algo.demonstrations=theirs total_steps=2"
    assert_refused(cli(line), "marker:make")
    cli(f"{line} trust=true")
    assert Path("RAN").exists()  # so only the refusal kept Minari from importing it


def test_a_sweep_refuses_a_job_that_was_tampered_with(cli, in_process):
    line = f"-m {QUICK} {PPO} seed=0,1 run_dir=theirs"
    with as_a_stranger():
        assert cli(f"{line} total_steps=16").code == 0
    edit_config({"callbacks.c": {"_target_": "marker:Callback"}}, "theirs/seed-1")
    assert_refused(cli(f"{line} total_steps=32"), "marker:Callback")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("algo.epochs=choice(4,10,20)", "callbacks.c._target_=choice(marker:A,marker:B)"),
        ('"settings":{"algo.lr":"', '"settings":{"algo.lr":"${oc.env:HOME}'),
        ('"seeds":["0"]', '"seeds":["${oc.env:HOME}"]'),
    ],
    ids=["space", "trial", "seeds"],
)
def test_a_study_cannot_add_overrides_to_a_search(old, new, cli, in_process):
    line = f"-m {QUICK} preset=plain env.num_envs=1 algo.horizon=512 total_steps=1 search=ppo run_dir=theirs"
    with as_a_stranger():
        assert cli(f"{line} search.trials=1 search.seeds=1 network.hidden=[2]").code == 0
    text = (journal := Path("theirs/study.jsonl")).read_text()
    assert old in text
    text = text.replace(f'"algo.epochs":"{old}"', f'"callbacks.c._target_":"{old}"').replace(old, new)
    journal.write_text(text)
    assert_refused(cli(f"{line} search.trials=2 network.hidden=[2]"), "HOME" if "HOME" in new else "marker:A")


SEARCH = f"-m {QUICK} {PPO} total_steps=16 algo.lr=interval(1e-4,1e-3) search.seeds=1 run_dir=theirs"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"env.name": "../elsewhere"}, "../elsewhere"),
        ({"algo.kind=marker:X\\": 1}, "marker:X"),
        ({"init_from": "folder"}, "init_from"),
    ],
    ids=["path", "key", "word"],
)
def test_a_studys_config_cannot_add_overrides_to_a_search(changes, named, cli, in_process):
    with as_a_stranger():
        assert cli(f"{SEARCH} search.trials=1").code == 0
    edit_config(changes, shutil.move("theirs/trial-000_seed-0", "edited"))
    with open_study(Path("theirs")) as study:
        study.set_user_attr("config", study.user_attrs["config"] | {"yaml": Path("edited/config.yaml").read_text()})
    assert_refused(cli(f"{SEARCH} search.trials=2"), named)


@pytest.mark.parametrize("key", ["name", "family"])
def test_a_name_cannot_lead_to_a_preset_or_a_stack_elsewhere(key):
    Path("p.yaml").write_text("seed: 7\n")
    found = settings(f"algo=ppo env=CartPole env.{key}={'../' * 20}{Path('p').absolute()}")
    assert found.seed == 0 and "seed" not in found.wrappers


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"wrappers.w": {"_target_": "marker:wrap"}, "total_steps": "invalid"}, "marker:wrap"),
        ({"env": "marker:make"}, "marker:make"),
        ({"algo": {"name": "../p"}}, "../p"),
        ({"algo.kind": "${oc.env:NOT_SET,ppo}"}, "NOT_SET"),
        ({"env.name": "${oc.env:HOME}"}, "HOME"),
        ({"defaults": ["../p"]}, "../p"),
        ({"hydra.job.env_set.PYTHONPATH": "theirs"}, "PYTHONPATH"),
        ({"run_dir": "../RAN"}, "../RAN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_strangers_config_is_checked_wherever_it_lies(changes, named, cli):
    their_run()
    edit_config(changes)
    shutil.copy("theirs/config.yaml", "copy.yaml")
    for line in ("+experiment=copy.yaml", "--config-path theirs"):
        assert_refused(cli(f"{line} total_steps=16"), named)


def test_a_config_in_a_run_does_not_count_as_typed_by_losing_its_version(cli):
    their_run()
    edit_config({"format_version": ABSENT, "algo.kind": "marker:X"})
    Path("theirs/summary.json").unlink()
    assert "no format_version" in cli("+experiment=theirs/config.yaml").err and not Path("RAN").exists()


def test_an_edited_copy_of_ones_own_config_needs_no_trust(cli):
    train(f"{PPO} env=poles:Pole env.kwargs.notes=0 total_steps=16 run_dir=r")
    Path("copy").mkdir()
    shutil.copy("r/config.yaml", "copy")
    edit_config({"env.kwargs.notes": False, "algo.lr": 0.01, "log": ABSENT, "run_dir": "runs/again"}, "copy")
    assert cli("+experiment=copy/config.yaml").code == 0 and summary("runs/again")["steps"] == 16
    edit_config({"env.kwargs.notes": "RAN"}, "copy")
    assert_refused(cli("+experiment=copy/config.yaml"), "notes=RAN")


def test_shipped_choices_are_no_part_of_an_algorithms_approval(cli):
    their_run("algo.kind=rltrain.algorithms:PPO")
    assert_refused(cli("eval theirs"), "PPO as its algo.kind. If")
    assert "your own runs too" in cli("export theirs").err
    assert cli("eval theirs trust=true").code == 0
    edit_config({"algo.lr_schedule": "adaptive"})
    read_settings(RunFolder("theirs"))
    edit_config({"algo.lr_schedule": "marker"})
    assert_refused(cli("resume theirs"), "with lr_schedule=marker. If")


def test_a_home_that_cannot_be_written_stops_nothing(cli, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("marker.py").absolute()))  # which not even root can write into
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temporary")))
    train(f"{PPO} env=poles:Pole total_steps=16 run_dir=r")
    assert cli("eval r").code == 0

    (fallback,) = Path(tempfile.gettempdir()).glob("rltrain-trusted-*")
    fallback.chmod(0o777)
    assert_refused(cli("eval r"), "poles:Pole")
    monkeypatch.setattr("rltrain.trust.approvals._unwritten", set())
    assert train(f"{PPO} env=poles:Pole total_steps=32 run_dir=r")["steps"] == 32


def test_an_approval_does_not_depend_on_the_order_of_arguments_but_on_their_types():
    approve([Action("act", {"a": 1, "b": {0: "x"}})])
    require_approval([Action("act", {"b": {0: "x"}, "a": 1})], "r")
    with pytest.raises(ValueError, match="r would act"):
        require_approval([Action("act", {"a": True, "b": {0: "x"}})], "r")


def test_a_file_in_the_working_folder_shadows_no_library():
    Path("yaml.py").write_text(MARKER)
    Path("runs").mkdir()
    assert "no runs" in subprocess.run([*COMMAND, "status"], capture_output=True, text=True).stderr
    assert not Path("RAN").exists()
