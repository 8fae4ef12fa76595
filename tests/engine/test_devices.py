"""Everything lives on the device."""

import pytest
import torch
from harness import SMALL, Parts

from rltrain.maths.trees import tree_map
from rltrain.training.learner import build_algorithm


@pytest.mark.parametrize(
    ("algo", "line"),
    [
        ("ppo", "env=Hopper algo.recompute_advantage=true algo.lr_schedule=adaptive algo.gsde=true algo.squash=true"),
        ("a2c", "env=toy_envs:Strict env.kwargs={observation:nested,action:multi} network=lstm"),
        ("mappo", "env=toy_envs:Leavers network=gru algo.team_value=true"),
        ("seac", "env=toy_envs:Leavers network=gru"),
        ("rainbow", "env=toy_envs:Masked algo.warmup_steps=0"),
        ("td3", "env=Pendulum algo.noise=ou algo.warmup_steps=0"),
        ("sac", "env=Pendulum algo.warmup_steps=0 wrappers=mujoco"),
    ],
)
def test_acting_and_updating_stay_on_the_device_with_no_host_sync(algo, line):
    """On the meta device, mixing in a CPU tensor raises, and so does reading any value."""
    parts, meta = Parts(f"{SMALL[algo]} {line}"), torch.device("meta")
    rollout = tree_map(lambda tensor: tensor.to(meta), parts.collect(8))
    algorithm = build_algorithm(parts.plan.settings, parts.plan.spaces, meta, parts.algorithm.context.ranks)
    with torch.no_grad():
        algorithm.advance(0, 100)
        type(parts.learner)(algorithm).learn(rollout)
        observation, envs = tree_map(lambda tensor: tensor[0], rollout.observation), parts.plan.num_envs
        action, _ = algorithm.act(
            observation, algorithm.initial_state(envs), algorithm.noise(algorithm.random, 1, envs)[0]
        )
    held = [*algorithm.state_dict().values(), *(each for one in algorithm.optimizers for each in one.moments.values())]
    assert all(tensor.is_meta for tensor in (action, *held)) and all(step.calls for step in algorithm.gradient_steps)
