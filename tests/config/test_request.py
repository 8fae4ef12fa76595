"""A command against a run that is already stored."""

from pathlib import Path

import pytest
from harness import summary, train

from rltrain.config.compose import compose
from rltrain.config.composer import sources
from rltrain.config.request import continue_with
from rltrain.errors import InputError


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
        with pytest.raises(InputError, match="repeat_action_probability"):
            continue_with(stored.settings, asked)


@pytest.mark.parametrize("change", [{"clip_reward": {}}, {"normalize_reward": None}], ids=["gains", "loses"])
def test_the_same_command_keeps_a_runs_wrappers_after_their_shipped_stack_has_changed(change, cli, monkeypatch):
    line = "env=Pendulum wrappers=mujoco env.num_envs=1 algo.horizon=8 total_steps=32 eval.episodes=0"
    whole = train(f"{line} run_dir=whole")
    train(f"{line} stop_at_step=16 run_dir=r")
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
    for other in ("wrappers=none", "wrappers=atari_ram", "wrappers=mujoco wrappers.frame_stack.frames=2"):
        assert cli(f"{other} run_dir=r").code == 2
