"""What a name means, and which stack it gets."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from harness import Parts, make, settings

from rltrain.envs.catalog import find_choice
from rltrain.errors import InputError
from rltrain.setup.env_setup import env_factory


@pytest.mark.parametrize(
    "name", ["MountainCar", "Hopper-v4", "SpaceInvaders", "ALE/Pong-v5", "simple_spread", "sisl/pursuit"]
)
def test_letter_case_makes_no_difference(name):
    assert find_choice(name.upper()) == find_choice(name.lower()) == find_choice(name)


@pytest.mark.parametrize("line", ["env=Qbert env.kwargs.obs_type=ram", "env=QbertBytes"])
def test_ram_is_the_consoles_own_bytes(line, monkeypatch):
    arguments = gym.spec(find_choice("Qbert").id).kwargs | {"obs_type": "ram"}
    monkeypatch.setitem(
        gym.registry, "QbertBytes-v0", EnvSpec("QbertBytes-v0", "ale_py.env:AtariEnv", kwargs=arguments)
    )
    with make(env_factory(settings(line)), "auto") as envs:
        envs.reset(0)
        for _ in range(20):
            seen = envs.step(np.full((1, 1, 1), 3)).observation["observation"]
            assert seen[0, 0].tolist() == envs.copies[0].adapter.env.unwrapped.ale.getRAM().tolist()


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("env.kwargs.obs_type=ram wrappers=atari wrappers.grey_resize=null", "wrappers=atari_ram"),
        ("env.kwargs.obs_type=rgb", "grey_resize=null"),
        ("env.kwargs.frameskip=2", "frame_skip.frames"),
    ],
)
def test_no_stack_overrules_the_emulators_arguments(line, remedy):
    with pytest.raises(InputError, match=remedy):
        Parts(f"env=Qbert {line}")
