"""With its general defaults, every algorithm learns the same from the same task, however that is written down.

Each case trains twice, on two forms of one task, and compares the weights. The matrix is every algorithm, with no
further feature and with each one or two that it can take, under every relation. A seeded sample of it is quick.
"""

import itertools
import random
import warnings
from functools import cache

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from harness import QUICK, Parts, request, slow
from metamorphic_envs import Drift
from minari.data_collector import EpisodeBuffer
from recipes import ALGORITHMS, SMALL

from rltrain.algorithms.lookup import find_algorithm, possible_extensions
from rltrain.callbacks.base import Callback
from rltrain.maths.trees import tree_map
from rltrain.training.launch import launch
from rltrain.training.start import Caller

# The env's arguments that each relation changes.
RELATIONS = {
    "large_observations": {"scale": 1024},
    "small_observations": {"scale": 2**-20},
    "shifted_observations": {"shift": 128},
    "large_rewards": {"pay": 1024},
    "small_rewards": {"pay": 2**-20},
    "large_costs": {"toll": 1024},
    "action_bounds": {"reach": 4096},
    "constant_input": {"constant": 3000.1},
    "reordered_keys": {"order": -1},
    "batched": {"resets": "SameStep"},
}
# Each feature's arguments for the env, and its keys. Datasets and the normalisers come with the algorithm.
FEATURES = {
    "hindsight": ({"goals": True}, "algo.her=true"),
    "recurrence": ({}, "network=gru network.memory={size:4,sequence_length:2,burn_in:1}"),
    "masks": ({"masks": True}, ""),
    "team": ({"agents": 2}, ""),
    "simulator": ({"resets": "NextStep"}, ""),
    "entities": ({"table": True}, "network.encoder=attention network.entity_width=4"),
    "branches": ({"branches": True}, ""),
    "fine_tuning": (
        {},
        "algo.optimizer=adamw algo.lr_warmup_steps=24 network.actor_hidden=[6,6] network.freeze=layers.0",
    ),
    "limits": ({}, "constraints.cost=0"),
    "priorities": ({}, "algo.prioritized=true algo.n_step=2"),
    "demonstrations": ({}, ""),
    "teacher": ({}, "algo.teacher=random"),
    "bonus": ({}, "algo.bonus=rnd algo.bonus_updates=1"),
    "shift": ({"camera": True}, "algo.augment=shift algo.shift_pixels=1 env.observation_kind={camera:image}"),
    "symmetry": ({}, "algo.augment=metamorphic_envs:transposed"),
}
REFUSED_PAIRS = [{"hindsight", "recurrence"}, {"hindsight", "team"}, {"simulator", "team"}]
REFUSED_PAIRS += [{"bonus", "hindsight"}, {"symmetry", "shift"}, {"symmetry", "recurrence"}]
WITHOUT_RECURRENCE = ("sil", "flashsac", "crossq", "td7", "pqn", "iql", "td3bc")
# How far apart rounding may leave two runs, as a share of how far the weights have moved.
TOLERANCE = 0.02


def arguments_for(name, features, relation):
    """The env's, or None if the algorithm cannot take this combination."""
    algo = ALGORITHMS[name]
    takes_team = "several" in algo.takes
    takes_box = "Box" in algo.takes or "any" in algo.takes
    takes_discrete = "Discrete" in algo.takes or "any" in algo.takes
    needs_team = takes_team and "one agent" not in algo.takes
    continuous = relation == "action_bounds" or not takes_discrete
    features = {*features, *["team"] * needs_team}
    refusals = [
        continuous and (not takes_box or "masks" in features),
        "demonstrations" in features and not algo.learns_from_replay,
        "teacher" in features and ("demonstrations" in features or "teacher" not in possible_extensions(type(algo))),
        "bonus" in features and (algo.is_offline or algo.only_imitates or name == "sil"),
        # C51 does not normalise its rewards, so its bonus is in their units.
        "bonus" in features and getattr(algo, "categorical", False) and str(relation).endswith("rewards"),
        {"symmetry", "masks", "branches"} <= features,
        "team" in features and not takes_team,
        features >= {"entities", "masks"} and algo.kind == "gail",
        "branches" in features and (continuous or not algo.takes_branches),
        features & {"hindsight", "priorities"} and not hasattr(algo, "her"),
        "recurrence" in features and algo.kind in WITHOUT_RECURRENCE,
        "limits" in features and (algo.is_offline or algo.kind in ("sil", "td7", "distill")),
        relation == "large_costs" and "limits" not in features,
        relation == "batched" and features & {"simulator", "team"},
        any(pair <= features for pair in REFUSED_PAIRS),
    ]
    given = {key: value for feature in sorted(features) for key, value in FEATURES[feature][0].items()}
    return None if any(refusals) else given | {"continuous": continuous}


def matrix():
    combinations = [each for size in range(3) for each in itertools.combinations(FEATURES, size)]
    cases = [case for case in itertools.product(ALGORITHMS, combinations, RELATIONS) if arguments_for(*case)]
    shuffled = random.Random(0).sample(cases, len(cases))
    # The quick sample has every algorithm, every combination of features and every relation.
    quick = {case for axis in range(3) for case in {each[axis]: each for each in shuffled}.values()}
    marked = [(pytest.param if case in quick else slow, case) for case in cases]
    return [mark(*case, id="-".join([case[0], *case[1], case[2]])) for mark, case in marked]


def write_dataset(name, env):
    def stacked(space, values):
        return gym.vector.utils.concatenate(space, values, gym.vector.utils.create_empty_array(space, len(values)))

    episodes = []
    for number in range(10):
        seen, actions, outcomes, costs = [env.reset()[0]], [], [], [0.0]
        while not outcomes or not any(outcomes[-1][1:]):
            actions.append(env.demonstration(number * (env.steps + 1) // 2))
            observation, *outcome, info = env.step(actions[-1])
            seen.append(observation), outcomes.append(outcome), costs.append(info["cost"])
        columns = dict(zip(("rewards", "terminations", "truncations"), map(np.array, zip(*outcomes))))
        columns |= {"observations": stacked(env.observation_space, seen), "actions": stacked(env.action_space, actions)}
        episodes.append(EpisodeBuffer(**columns, infos={"cost": np.array(costs)}))
    with warnings.catch_warnings(action="ignore"):
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        minari.create_dataset_from_buffers(f"{name}-v0", episodes, **spaces)


def command(name, features, arguments, dataset):
    """The algorithm's general defaults, at a small size."""
    algo = ALGORITHMS[name]
    if hasattr(algo, "demonstrations") or "demonstrations" in features:
        write_dataset(dataset, Drift(**{key: value for key, value in arguments.items() if key != "resets"}))
    small = SMALL | {"demonstrations": dataset, "optimizer_eps": 1e-4}
    keys = [f"algo.{key}={value}" for key, value in small.items() if hasattr(algo, key)]
    keys += [f"algo.demonstrations={dataset}"] if "demonstrations" in features else []
    keys += [f"env.kwargs.{key}={value}" for key, value in arguments.items()]
    env = f"env=metamorphic_envs:{'batched' if 'resets' in arguments else 'Drift env.backend=sync'} env.num_envs=2"
    own = " ".join(FEATURES[feature][1] for feature in features)
    own = own.replace("layers.0", "embedding") if name == "flashsac" else own
    return f"{QUICK} algo={name} {env} {' '.join(keys)} {own} network.hidden=[8] total_steps=96 eval.episodes=0"


class Change(Callback):
    """How the trained weights move over a run."""

    def weights(self, run):
        return torch.cat([optimizer.weights.flatten() for optimizer in run.algorithm.optimizers])

    def on_start(self, run):
        self.start = self.weights(run)

    def on_end(self, run):
        self.change = self.weights(run) - self.start


@cache
def learned(name, features, form, **arguments):
    probe = Change()
    launch(request(command(name, features, arguments, dataset=form)), Caller("python", callbacks=[probe]))
    return probe.change


def assert_alike(first, second):
    assert first.norm() > 0 and (first - second).norm() < TOLERANCE * first.norm()


@pytest.mark.parametrize(("name", "features", "relation"), matrix())
def test_another_form_of_the_task_teaches_the_same(name, features, relation):
    arguments = arguments_for(name, features, relation)
    first = learned(name, features, "first", **arguments)
    second = learned(name, features, "second", **arguments | RELATIONS[relation])
    assert_alike(first, second)


@torch.no_grad()
def reorder_weights(algorithm):
    """Each agent's own copy of the weights, and its column of an agent-ID embedding."""
    for name, parameter in algorithm.named_parameters():
        parameter.copy_(
            parameter.flip(-1 if name.endswith("names.weight") else 0) if parameter.dim() > 1 else parameter
        )


# QMIX's mixer has weights for each place in the team, and a dataset fixes the order of its agents.
TEAMS = [name for name, algo in ALGORITHMS.items() if "several" in algo.takes and name not in ("qmix", "gail", "bc")]


@pytest.mark.parametrize("features", [(), ("masks",), slow(("masks", "recurrence"))], ids="-".join)
@pytest.mark.parametrize("name", [name if name in ("mappo", "seac", "vdn") else slow(name) for name in TEAMS])
def test_reordering_the_agents_reorders_what_they_learn(name, features):
    line = command(name, features, arguments_for(name, ("team", *features), None), "") + " network.agent_embedding=0"
    first, second = Parts(line), Parts(line)
    (own,), (reordered,) = first.algorithm.optimizers, second.algorithm.optimizers
    start = own.weights.clone()
    reorder_weights(second.algorithm)
    by_step = ("observation", "action", "reward", "terminated", "truncated", "next_observation")
    # Each of SEAC's learners has a hidden state for every agent's steps.
    state_axes = (1, 2) if issubclass(find_algorithm(ALGORITHMS[name].kind), find_algorithm("seac")) else (1,)
    with torch.no_grad():
        for _ in range(8):
            second.algorithm.advance(first.steps, 96)
            rollout = first.collect()
            flipped = {key: tree_map(lambda x: x.flip(2), getattr(rollout, key)) for key in by_step}
            flipped |= {
                key: tree_map(lambda x: x.flip(state_axes), getattr(rollout, key)) for key in ("state", "states")
            }
            first.learner.learn(rollout)
            second.learner.learn(rollout._replace(**flipped))
    reorder_weights(second.algorithm)
    assert_alike(own.weights - start, reordered.weights - start)
