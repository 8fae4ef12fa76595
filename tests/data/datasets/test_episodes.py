"""The actions, masks and endings that are read from a dataset."""

from types import SimpleNamespace

import dataset_envs
import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from dataset_envs import Shift, save_episodes
from harness import SMALL, Parts, record

from rltrain.algorithms.extensions.gail import Pairs
from rltrain.data.datasets.loading import load_dataset
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces

SHIFT = "env=dataset_envs:Shift"
# Shift's masks, before each of its steps.
GEARS = [[0, 1, 1], [1, 0, 1], [1, 1, 0]]
STEPS = torch.arange(3)


def loaded(name, line):
    return load_dataset(name, Parts(f"algo=ppo {line}").plan.spaces, True, torch.device("cpu"))


def save(env, actions, **more):
    episode = {"observations": np.zeros((4, 1), np.float32), "actions": actions, "rewards": np.zeros(3)}
    ends = {"terminations": np.arange(3) == 2, "truncations": np.zeros(3, bool)}
    save_episodes("toy/own-v0", env, [episode | ends | more])


def test_an_action_beyond_its_bounds_is_read_as_the_env_took_it():
    save(Shift(nested=True), {"gear": np.array([2, 3, 1]), "push": np.float32([[-50], [3], [4.5]])})
    action = loaded("toy/own", f"{SHIFT} env.kwargs.nested=true").read("action", STEPS)
    assert action[:, 0].tolist() == [[1, -1], [2, 0.5], [0, 1]]


@pytest.mark.parametrize(
    ("actions", "masks", "message"),
    [
        ([2, 3, 0], [*GEARS, [0, 0, 0]], "episode 0: its action 0 is not one of Discrete"),
        ([2, 2, 1], [*GEARS, [0, 0, 0]], "action_mask forbids the action of step 1"),
        ([2, 3, 1], [[1, 1]] * 4, r"has the shape \(4, 2\), but needs \(4, 3\)"),
    ],
)
def test_actions_that_the_env_could_not_have_taken_are_refused(actions, masks, message):
    save(Shift(), np.array(actions), infos={"action_mask": np.array(masks)})
    with pytest.raises(InputError, match=message):
        loaded("toy/own", SHIFT)


@pytest.mark.parametrize(
    ("masks", "expected"),
    [([*GEARS, [0, 0, 0]], GEARS), (GEARS, GEARS), ([*GEARS[1:], [0, 0, 0]], [[1, 1, 1], *GEARS[1:]])],
)
def test_masks_in_the_infos_are_lined_up_with_the_actions(masks, expected):
    save(Shift(), np.array([2, 1, 2]), infos={"action_mask": np.array(masks)})
    assert loaded("toy/own", SHIFT).observations(STEPS)["mask"][:, 0, 0].tolist() == expected


def test_masks_in_the_observations_are_read(monkeypatch):
    def shown():
        env = Shift()
        space = gym.spaces.Dict(x=env.observation_space, action_mask=gym.spaces.MultiBinary(3))
        return gym.wrappers.TransformObservation(env, lambda x: {"x": x, "action_mask": env.action_masks()}, space)

    monkeypatch.setattr(dataset_envs, "shown", shown, raising=False)
    observations = {"x": np.zeros((4, 1), np.float32), "action_mask": np.int8([*GEARS, [1, 1, 1]])}
    save(shown(), np.array([2, 1, 2]), observations=observations)
    assert loaded("toy/own", "env=dataset_envs:shown").observations(STEPS)["mask"][:, 0, 0].tolist() == GEARS


@pytest.mark.parametrize("nested", [False, True])
def test_a_recording_keeps_its_masks_and_the_learners_read_them(cli, nested):
    line = f"{SHIFT} env.kwargs.nested={nested}"
    record(cli, f"{SMALL['a2c']} {line} total_steps=16", episodes=1)
    masks = minari.load_dataset("toy/expert-v0")[0].infos["action_mask"]
    assert (masks["gear"] if nested else masks).tolist() == [*GEARS, [1, 1, 1]]
    gail = Parts(f"{SMALL['gail']} {line} algo.demonstrations=toy/expert").algorithm.extensions.reward_transforms[0]
    pairs = Pairs(gail.dataset.observations(STEPS), gail.dataset.read("action", STEPS), None)
    assert gail.features(pairs)[:, 0, -3:].tolist() == GEARS
    if not nested:
        bc = Parts(f"algo=bc {line} algo.demonstrations=toy/expert").algorithm
        assert bc.loss(*bc.sample(STEPS))[0].item() == pytest.approx(np.log(2), abs=0.02)


@pytest.mark.parametrize("options", [[3, 3, 3], [3, 4, 3]])
def test_a_teams_recording_keeps_each_agents_masks_and_ending_and_the_shared_reward(cli, options):
    line = f"env=dataset_envs:Crew env.kwargs.options={options}".replace(", ", ",")
    record(cli, f"{SMALL['ippo']} {line} total_steps=16", episodes=1)
    dataset = loaded("toy/expert", line)
    masks = dataset.observations(STEPS)["mask"][:, :, 0, :3]
    assert [masks[0, 0].tolist(), masks[:, 1].tolist()] == [GEARS[0], [*GEARS[1:], GEARS[0]]]
    assert dataset.read("terminated", STEPS).T.tolist() == [[1, 1, 1], [0, 0, 0], [0, 0, 1]]
    assert (dataset.read("reward", STEPS) == 6).all()
    gail = Parts(f"{SMALL['gail']} {line} algo.demonstrations=toy/expert")
    indices, agents, share, length = gail.algorithm.extensions.reward_transforms[0].expert_endings
    assert (indices.tolist(), agents.tolist(), share, length) == ([0, 2], [0, 2], 2 / 7, 3)
    assert gail.iterate()["loss/ending_discriminator"] > 0


def test_whole_episodes_keep_their_order_and_the_scale_of_a_one_sided_action():
    nested = gym.spaces.Dict(place=gym.spaces.Box(-99, 99, (2, 2), np.float64), room=gym.spaces.Discrete(5, start=1))
    push = gym.spaces.Box(np.float32([0, -4]), np.float32([np.inf, 4]))
    places = np.arange(16.0).reshape(4, 2, 2)
    pushes = np.float32([[np.exp(u / 3) - np.exp(-3), 2 * u] for u in (-1, 0, 2)])
    env = SimpleNamespace(observation_space=nested, action_space=push)
    save(env, pushes, observations={"place": places, "room": np.array([1, 5, 2, 3])})
    dataset = load_dataset("toy/own", Spaces("single", (0,), (nested,), (push,)), True, torch.device("cpu"))
    assert dataset.read("next_observation.place", STEPS).flatten().tolist() == list(range(4, 16))
    assert dataset.read("observation.room", STEPS).flatten().tolist() == [0, 4, 1]
    assert dataset.read("action", STEPS).flatten().tolist() == pytest.approx([-1, -0.5, 0, 0, 2, 1], abs=1e-6)
