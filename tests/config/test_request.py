"""A command against a run that is already stored."""

from pathlib import Path

import pytest
from harness import summary, train

from rltrain.config.compose import compose
from rltrain.config.composer import sources
from rltrain.resume.continuation import requested_changes


def test_continuing_uses_the_stored_config_not_todays_preset(cli):
    train("env=CartPole total_steps=600 stop_at_step=1 run_dir=r")
    config = Path("r/config.yaml")
    config.write_text(config.read_text().replace("gamma: 0.98", "gamma: 0.5"))
    assert cli("env=CartPole-v1 run_dir=r").code == 0 and "gamma: 0.5" in config.read_text()
    for other in ("algo=a2c", "env=Acrobot", "seed=1", "wrappers=mujoco", "network=gru", "preset=none"):
        assert cli(f"{other} run_dir=r").code == 2


def test_a_game_with_and_without_sticky_actions_are_two_runs():
    plain, sticky = compose(["env=Pong"]), compose(["env=ALE/Pong-v5"])
    for stored, asked in ((plain, sticky), (sticky, plain)):
        assert "env.kwargs.repeat_action_probability" in requested_changes(stored.settings, asked, {})


@pytest.mark.parametrize("change", [{"clip_reward": {}}, {"normalize_reward": None}], ids=["gains", "loses"])
def test_the_same_command_keeps_a_runs_wrappers_after_their_shipped_stack_has_changed(
    change, cli, monkeypatch, in_process
):
    line = "env=Pendulum wrappers=mujoco env.num_envs=1 algo.horizon=8 total_steps=32 eval.episodes=0"
    whole = train(f"{line} run_dir=whole")
    train(f"{line} stop_at_step=16 run_dir=r")
    cli(f"-m {line} run_dir=grid")
    read_yaml = sources.read_yaml

    def read_changed_yaml(path):
        values, text = read_yaml(path)
        if path.parts[-2:] == ("wrappers", "mujoco.yaml"):
            values = {name: options for name, options in (values | change).items() if options is not None}
        return values, text

    monkeypatch.setattr(sources, "read_yaml", read_changed_yaml)
    monkeypatch.setattr(sources.Repository, "installed", {})
    result = cli(f"{line} run_dir=r")
    assert result.code == 0 and "(normalize_observation, normalize_reward)" in result.out
    assert summary("r")["weights_sha256"] == whole["weights_sha256"]
    assert "1 skipped" in cli(f"-m {line} run_dir=grid").out
    for other in ("wrappers=none", "wrappers=atari_ram", "wrappers=mujoco wrappers.frame_stack.frames=2"):
        assert cli(f"{other} run_dir=r").code == 2


@pytest.mark.parametrize(
    "first", ["wrappers=none wrappers.normalize_reward={}", "wrappers=mujoco wrappers.last_reward={}"]
)
def test_another_stack_is_refused_even_if_it_shares_an_entry_with_the_runs(first, cli):
    line = "env=Pendulum env.num_envs=1 algo.horizon=8 total_steps=16 eval.episodes=0 stop_at_step=8 run_dir=r"
    train(f"{line} {first}")
    result = cli(f"{line} wrappers=mujoco")
    assert result.code == 2 and "wrappers is [" in result.err


def test_a_run_that_did_not_record_its_stack_takes_only_equal_entries():
    asked = compose(["env=Pendulum", "wrappers=mujoco"])
    shorter = asked.settings.changed({"wrappers.normalize_reward": None})
    assert requested_changes(asked.settings, asked, {}) == {}
    assert list(requested_changes(shorter, asked, {})) == ["wrappers"]
