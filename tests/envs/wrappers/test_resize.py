"""wrappers.resize and wrappers.grey_resize."""

import gymnasium as gym
import numpy as np
import pytest
from augment_envs import Camera
from gymnasium.spaces import Box, Dict, Tuple
from harness import QUICK, SMALL, Parts

from rltrain.envs.wrappers.built_in import GreyResize, Resize


def test_one_key_is_resized_by_averaging_and_the_others_stay():
    picture = Box(0, 255, (16, 16, 3), np.uint8)
    env = gym.Env()
    env.observation_space = Dict(arm=Tuple([Box(-1, 1, (2,)), picture]), top=picture)
    red = np.zeros((16, 16, 3), np.uint8)
    red[::2, :8, 0] = 200
    observation = {"arm": (np.float32([0.5, 1]), red), "top": red}
    for wrapper, expected in ((Resize, [[[100, 0, 0], [0, 0, 0]]] * 2), (GreyResize, [[30, 0]] * 2)):  # 0.299 × 100
        wrapped = wrapper(env, 2, "arm")
        found = wrapped.observation(observation)
        assert found["arm"][1].tolist() == expected and found["top"] is red and found in wrapped.observation_space
    assert observation["arm"][1] is red


@pytest.mark.parametrize("channels", [1, 3])
def test_without_a_key_every_picture_is_resized_and_a_small_map_is_not(channels):
    for wrapper, shape in ((Resize, (8, 8, channels)), (GreyResize, (8, 8))):
        observation, _ = wrapper(Camera(channels=channels), 8).reset(seed=0)
        assert observation["camera"].shape == shape and observation["map"].shape == (5, 5, 1)


def test_a_grey_stack_beside_a_vector_trains():
    wrappers = "wrappers.grey_resize={key:camera,size:36} wrappers.frame_stack.frames=2"
    parts = Parts(f"{SMALL['ppo']} env=augment_envs:Camera {wrappers}")
    assert parts.collect().observation["observation.camera"].shape[3:] == (2, 36, 36) and parts.iterate()


@pytest.mark.parametrize(
    ("key", "message"), [("joints", "needs a grey or RGB image"), ("cam", "only these keys: camera, joints, map")]
)
def test_a_key_that_is_no_image_is_refused(key, message, cli):
    result = cli(f"{QUICK} env=augment_envs:Camera wrappers.resize.key={key}")
    assert result.code == 2 and message in result.err
