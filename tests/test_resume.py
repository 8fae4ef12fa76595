"""Stopping, killing and continuing."""

import errno
import gc
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import QUICK, SMALL, assert_resumes_exactly, rows, start, summary, train, train_and_kill, wait_until
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import rltrain
from rltrain.config.compose import compose
from rltrain.config.request import continue_with
from rltrain.envs import history
from rltrain.errors import InputError, RunError
from rltrain.runs.archive import read_archive, write_archive
from rltrain.runs.folder import RunFolder, create_unique_folder

TINY = f"{SMALL['ppo']} env=CartPole env.backend=sync"


@pytest.mark.parametrize("backend", ["sync", "async", "native"])
@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_killed_and_continued_equals_uninterrupted_on_every_backend(algo, backend, capsys):
    assert_resumes_exactly(f"{SMALL[algo]} env=Hopper env.backend={backend} env.reseed_every=20", capsys)


@pytest.mark.parametrize(
    ("algo", "line"),
    [("ppo", "env=Hopper env.backend=native"), ("a2c", "env=Hopper env.backend=async"), ("dqn", "env=CartPole")],
)
def test_killed_and_continued_equals_uninterrupted_when_compiled(algo, line, capsys):
    assert_resumes_exactly(f"{SMALL[algo]} {line} env.reseed_every=20 compile=true", capsys)
    assert "compile: true" in Path("killed/config.yaml").read_text()
    assert "Compiling failed" not in Path("killed/train.log").read_text()


@pytest.mark.parametrize(
    ("algo", "line"),
    [
        ("a2c", "env=Pendulum algo.gsde=true network=lstm"),
        ("ppo", "env=LunarLander algo.lr_schedule=adaptive network=gru"),
        ("sil", "env=CartPole"),
        ("dqn", "env=CartPole algo.target_every=30"),
        ("c51", "env=toy_envs:Masked algo.atoms=5"),
        ("rainbow", "env=toy_envs:Strict env.kwargs.observation=nested wrappers.frame_stack.frames=2"),
        ("ddpg", "env=Pendulum algo.noise=ou algo.prioritized=true"),
        ("td3", "env=Hopper algo.n_step=3 wrappers=mujoco"),
        ("sac", "env=Pendulum algo.prioritized=true"),
        ("sac", "env=CartPole"),
        ("iac", "env=toy_envs:Leavers network=gru algo.horizon=1 log.every=16"),
        ("snac", "env=simple_spread"),
        ("seac", "env=simple_spread network=gru env.backend=sync"),
        ("ippo", "env=toy_envs:Neighbours env.kwargs.length=7"),
        ("mappo", "env=simple_spread network=gru env.reseed_every=20"),
    ],
)
def test_killed_and_continued_equals_uninterrupted_for_every_algorithm(algo, line, capsys):
    assert_resumes_exactly(f"{SMALL[algo]} {line}", capsys)


def test_gail_resumes_exactly(cli, capsys):
    train(f"{TINY} total_steps=16 run_dir=teacher")
    cli("eval teacher record=expert")
    assert_resumes_exactly(f"{SMALL['gail']} env=CartPole algo.demonstrations=expert algo.lr_schedule=adaptive", capsys)


@pytest.mark.parametrize("backend", ["native", "sync"])
def test_atari_resumes_exactly_with_sticky_actions_and_reseeding(backend, capsys):
    line = f"{SMALL['dqn']} env=ALE/Breakout-v5 env.backend={backend} env.num_envs=2 network=mlp eval.episodes=1"
    line += " env.reseed_every=100 algo.epsilon_schedule=constant algo.updates_per_step=0.02 eval.deterministic=false"
    assert_resumes_exactly(line, capsys, total=800, saved=640, killed=704)


def test_evaluating_logging_and_the_stored_config_change_no_weight(cli):
    line = f"{SMALL['ppo']} env=Pendulum env.backend=sync total_steps=96"
    weights = train(f"{line} eval.every=48 run_dir=a")["weights_sha256"]
    assert train(f"{line} eval.every=24 eval.deterministic=false log.every=1")["weights_sha256"] == weights
    assert train(f"{line} seed=1")["weights_sha256"] != weights
    for number, source in enumerate(
        ["--config-path a", "--config-dir a --config-name config", "+experiment=a/config.yaml"]
    ):
        assert cli(f"{source} run_dir=b{number}").code == 0
        assert summary(f"b{number}")["weights_sha256"] == weights


def test_a_checkpoint_keeps_the_statistics_of_its_own_time(cli):
    train(f"{SMALL['a2c']} env=toy_envs:Counter wrappers=mujoco total_steps=16 checkpoint.keep=5 run_dir=r")
    first = Path("r/checkpoints/step_0000000016.safetensors")
    tree = read_archive(first)
    tree["weights"]["normalize_observation.moments.vector.mean"].fill_(10)
    tree["weights"]["normalize_observation.moments.vector.variance"].fill_(4)
    write_archive(first, tree)
    cli("resume r total_steps=64")
    policy = rltrain.load("r", at=16)
    policy.act(np.array([500.0]))
    assert policy._algorithm.normalize_observation({"vector": torch.tensor([14.0])}, "vector").item() == 2.0


def test_the_budget_and_its_schedules(cli):
    line = (
        "algo=a2c env=toy_envs:Counter env.num_envs=1 algo.horizon=10 algo.lr=1e-3 algo.lr_schedule=linear log.every=10"
    )
    assert train(f"{line} total_steps=1000 run_dir=r", callback=lambda row: row["step"] < 500)["status"] == "stopped"
    assert summary("r")["steps"] == 500 and cli("resume r").code == 0
    assert rows("r")[50]["train/lr"] == pytest.approx(5e-4) and summary("r")["steps"] == 1000
    finished = summary("r")
    assert "nothing to do" in cli("resume r").out and summary("r") == finished

    assert "lr 0 -> 0.0005" in cli("resume r total_steps=2e3").out
    assert [row["step"] for row in rows("r")] == list(range(10, 2001, 10))
    stored = Path("r/config.yaml").read_text()
    for command in ("resume r network.hidden=[32]", f"{line} network.hidden=[32] run_dir=r"):
        refused = cli(command)
        assert refused.code == 2 and "network.hidden is [64, 64]" in refused.err
    assert Path("r/config.yaml").read_text() == stored


def test_continuing_uses_the_stored_config_not_todays_preset(cli):
    train("env=CartPole total_steps=600 stop_at_step=1 run_dir=r")
    config = Path("r/config.yaml")
    config.write_text(config.read_text().replace("gamma: 0.98", "gamma: 0.5"))
    assert cli("env=CartPole-v1 run_dir=r").code == 0 and "gamma: 0.5" in config.read_text()
    for other in ("algo=a2c", "env=Acrobot", "seed=1", "wrappers=mujoco", "network=gru", "preset=none"):
        assert cli(f"{other} run_dir=r").code == 2


def test_a_stopped_run_can_be_told_to_end_where_it_stands(cli):
    train(f"{TINY} total_steps=640 log.every=16 stop_at_step=32 run_dir=r")
    cli("resume r total_steps=32")
    assert summary("r")["status"] == "finished" and [row["step"] for row in rows("r")] == [16, 32]


def test_each_step_is_logged_once_after_a_kill():
    line = (
        "algo=a2c env=toy_envs:Counter env.num_envs=1 algo.horizon=10 log.every=10 checkpoint.every=100 total_steps=200"
    )
    train_and_kill(f"{line} run_dir=r", 150)
    assert RunFolder("r").status() == "stopped"
    train(f"{line} run_dir=r")
    events = [event for path in Path("r").glob("events.*") for event in LegacyEventFileLoader(str(path)).Load()]
    steps = [event.step for event in events for value in event.summary.value if value.tag == "loss/critic"]
    assert steps == [row["step"] for row in rows("r")] == list(range(10, 201, 10))
    assert any(value.metadata.plugin_data.plugin_name == "hparams" for event in events for value in event.summary.value)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT])
def test_a_signal_saves_at_once(number, cli):
    def send(row):
        if row["step"] == 48:
            os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    result = train(f"{TINY} log.every=16 total_steps=96 run_dir=r", callback=send)
    assert (result["status"], result["steps"], signal.getsignal(number)) == ("stopped", 48, before)
    cli("resume r")
    assert summary("r")["weights_sha256"] == train(f"{TINY} total_steps=96")["weights_sha256"]


def test_ctrl_c_reaches_the_trainer_but_not_its_workers():
    process = start(f"{QUICK} {TINY} env.backend=async total_steps=1e9 run_dir=r", start_new_session=True)
    wait_until(lambda: summary("r").get("steps"))
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and output.endswith("Continue with: rltrain resume r\n")
    assert len(output.splitlines()) == 7  # the banner and that line, and no library's noise


def test_a_second_ctrl_c_leaves_at_once():
    def interrupt_twice(row):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(f"{TINY} log.every=16 run_dir=r", callback=interrupt_twice)
    assert not Path("r/checkpoints").exists() and summary("r")["status"] == "stopped"


def test_time_and_return_limits(cli):
    assert cli(f"{QUICK} {TINY} total_steps=1e9 max_minutes=0.01 run_dir=timed").code == 75
    assert "max_minutes: null" in Path("timed/config.yaml").read_text()
    line = f"{SMALL['a2c']} env=toy_envs:Counter eval.every=32 total_steps=64 run_dir=solved"
    assert train(f"{line} stop_at_return=3")["steps"] == train(line)["steps"] == 32
    assert train(f"{line} stop_at_return=4")["steps"] == 64


def test_rotation_keeps_the_newest_and_the_best():
    train(f"{TINY} total_steps=160 checkpoint.every=16 eval.every=16 checkpoint.keep=3 run_dir=r")
    names = sorted(path.stem for path in Path("r/checkpoints").iterdir())
    assert names == ["best", "step_0000000128", "step_0000000144", "step_0000000160"]
    assert read_archive(Path("r/checkpoints/best.safetensors"))["eval_return"] == max(
        row["eval/return"] for row in rows("r")
    )
    with pytest.raises(InputError, match="latest, best, 128, 144, 160"):
        rltrain.load("r", at=16)


@pytest.mark.parametrize("damage", ["cut", "flipped", "chunk"])
def test_a_damaged_checkpoint_gives_way_to_the_last_good_one(damage, cli):
    line = f"{SMALL['dqn']} env=CartPole env.num_envs=1 total_steps=96 checkpoint.every=32"
    train(f"{line} stop_at_step=64 run_dir=r")
    path = Path("r/checkpoints/step_0000000064.safetensors")
    data = path.read_bytes()
    if damage == "chunk":
        Path("r/checkpoints/replay", read_archive(path)["chunks"][-1] + ".safetensors").unlink()
    else:
        path.write_bytes(data[:-100] if damage == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    Path("r/checkpoints/step_0000000080.safetensors.partial").write_bytes(data[:50])
    assert "Using the last good checkpoint, at step 32" in cli("resume r").out
    assert summary("r")["weights_sha256"] == train(line)["weights_sha256"]
    assert not list(Path("r").rglob("*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint_intact(monkeypatch):
    def fill_disk(row):
        def fail(descriptor):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if row["step"] == 48:
            disk.setattr(os, "fsync", fail)

    line = f"{TINY} total_steps=96 log.every=16 checkpoint.every=32 checkpoint.keep=1"
    with monkeypatch.context() as disk, pytest.raises(RunError, match=r"(?s)No space left.*step 32 is intact"):
        train(f"{line} run_dir=r", callback=fill_disk)
    assert train(f"{line} run_dir=r")["weights_sha256"] == train(line)["weights_sha256"]


def test_damage_that_cannot_be_mended_is_explained_and_nothing_is_overwritten(cli):
    train(f"{TINY} total_steps=64 stop_at_step=16 run_dir=good")
    for name, old, new, message in [
        ("config.yaml", b"format_version: 1", b"format_version: 99", "format version 99"),
        ("config.yaml", b"algo:", b"algo: [", "missing, damaged"),
        (
            "checkpoints/step_0000000016.safetensors",
            b'"format_version":"1"',
            b'"format_version":"9"',
            "Upgrade rltrain",
        ),
        ("checkpoints/step_0000000016.safetensors", b"{", b"[", "no checkpoint is whole"),
    ]:
        shutil.rmtree("r", ignore_errors=True)
        path = Path(shutil.copytree("good", "r"), name)
        path.write_bytes(damaged := path.read_bytes().replace(old, new, 1))
        result = cli("resume r")
        assert (result.code, message in result.err, path.read_bytes()) == (2, True, damaged)
    for name in ("summary.json", "metrics.jsonl"):
        Path("good", name).write_text("{broken")
    assert cli("resume good").code == 0 and summary("good")["steps"] == 64


@pytest.mark.parametrize(
    ("line", "change", "reason"),
    [
        ("env=toy_envs:Remembers env.reseed_every=1", "", "led to another observation"),
        ("env.replay_actions=false", "", "env.replay_actions is false"),
        ("env=toy_envs:Counter env.kwargs.length=0 eval.max_steps=2", "", "an episode is longer than"),
        ("env=toy_envs:Counter", "threads=2", "threads was 1, now 2"),
    ],
)
def test_an_inexact_continuation_says_so_in_one_line(line, change, reason, cli, monkeypatch):
    monkeypatch.setattr(history, "MAX_ACTIONS", 10)
    train(f"{SMALL['a2c']} {line} env.backend=sync total_steps=64 stop_at_step=32 run_dir=r")
    result = cli(f"resume r {change}")
    assert result.code == 0 and len(re.findall(f"not bit-exact: .*{reason}", result.out)) == 1


def test_a_checkpoint_from_a_gpu_opens_and_continues_without_one(cli):
    train(f"{TINY} total_steps=64 stop_at_step=32 run_dir=r")
    path, config = Path("r/checkpoints/step_0000000032.safetensors"), Path("r/config.yaml")
    tree = read_archive(path)
    tree["config"]["device"] = tree["arithmetic"]["device"] = "cuda"
    write_archive(path, tree)
    config.write_text(config.read_text().replace("device: cpu", "device: cuda"))
    assert rltrain.load("r").act(np.zeros(4)) in (0, 1)
    assert "device was cuda, now cpu" in cli("resume r device=cpu").out


def test_two_launches_get_two_folders_and_a_live_run_one_writer(cli):
    assert len({create_unique_folder("ppo") for _ in range(3)}) == 3
    answers = []
    train(f"{TINY} total_steps=16 run_dir=r", callback=lambda row: answers.append(cli("resume r")))
    assert answers[0].code == 2 and "another process is training" in answers[0].err


@pytest.mark.parametrize("name", ["my runs/a=b,c é", "2026_01_05", "it's [x]", "1e3"])
def test_a_printed_path_works_when_pasted_and_a_folder_can_move(name, cli, capsys):
    rltrain.train(*f"{QUICK} {TINY} total_steps=32 stop_at_step=16".split(), f"run_dir={name}")
    command = capsys.readouterr().out.split("Continue with: rltrain ")[1]
    assert cli(cli(command).out.split("Next: rltrain ")[1]).code == 0
    Path(name).rename("moved")
    assert "Continuing from step 32." in cli("resume moved total_steps=48").out


def test_a_save_leaves_no_copies_for_the_garbage_collector():
    def copies():
        return sum(type(each) is torch.Tensor and each.shape == (1234,) for each in gc.get_objects())

    tree = {"weights": [torch.zeros(1234)]}
    gc.disable()
    try:
        write_archive(Path("saved"), tree)
        assert copies() == 1
    finally:
        gc.enable()


def test_init_from_takes_weights_and_normalisers():
    source = train(f"{SMALL['ppo']} env=Pendulum total_steps=32 run_dir=source")
    train(f"{SMALL['a2c']} env=Pendulum seed=5 init_from=source total_steps=16 algo.lr=1e-12 run_dir=r")
    old, new = (read_archive(next(Path(name, "checkpoints").glob("step_*")))["weights"] for name in ("source", "r"))
    assert new["normalize_observation.moments.vector.count"] == source["steps"] + 16
    torch.testing.assert_close(old["network.head.mean.weight"], new["network.head.mean.weight"])
    with pytest.raises(InputError, match=r"does not fit.*\[1, 8\] there and \[1, 64\] here"):
        train("env=Pendulum init_from=source")
    for change in ("network.activation=relu", "network.layer_norm=true", "algo.squash=true"):
        with pytest.raises(InputError, match=f"does not fit: {change.partition('=')[0]} is"):
            train(f"{SMALL['ppo']} env=Pendulum init_from=source {change}")


def test_a_run_that_has_lost_its_checkpoints_is_not_begun_again(cli):
    train(f"{SMALL['a2c']} total_steps=16 run_dir=r")
    shutil.rmtree("r/checkpoints")
    before = rows("r")
    assert "checkpoints are missing" in cli("resume r total_steps=32").err and rows("r") == before


def test_resuming_keeps_a_users_event_files_and_takes_any_spelling_of_the_env(cli):
    train(f"{SMALL['a2c']} total_steps=16 run_dir=r")
    Path("r/events.out.tfevents.1.mine").touch()
    assert cli("resume r total_steps=32 env=CartPole-v1").code == 0 and Path("r/events.out.tfevents.1.mine").exists()
    assert "env.id is CartPole-v1" in cli("resume r env=Acrobot").err


def test_a_game_with_and_without_sticky_actions_are_two_runs():
    plain, sticky = compose(["env=Pong"]), compose(["env=ALE/Pong-v5"])
    for stored, asked in ((plain, sticky), (sticky, plain)):
        with pytest.raises(InputError, match="repeat_action_probability"):
            continue_with(stored.settings, asked)
