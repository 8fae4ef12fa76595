"""A command against a run that is already stored."""

from pathlib import Path

import pytest
from harness import train

from rltrain.config.compose import compose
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


def test_the_stacks_that_stored_commands_name_keep_their_entries():
    assert list(compose(["wrappers=mujoco"]).settings.wrappers) == ["normalize_observation", "normalize_reward"]
    atari = "sticky_actions noop_start frame_skip grey_resize fire_reset life_loss clip_reward frame_stack"
    assert list(compose(["wrappers=atari"]).settings.wrappers) == atari.split()
