"""Action masks."""

import numpy as np
import pytest
from harness import SMALL, Parts, train

import rltrain
from rltrain.errors import InputError


@pytest.mark.parametrize("where", ["observation", "info"])
@pytest.mark.parametrize("algo", ["a2c", "ppo network=gru", "sil", "dqn", "rainbow", "sac"])
def test_no_masked_action_is_ever_sent(algo, where):
    name, _, rest = algo.partition(" ")
    line = f"{SMALL[name]} {rest} env=toy_envs:Masked env.kwargs.where={where} env.backend=sync total_steps=96"
    train(f"{line} eval.deterministic={where == 'info'} run_dir=r")
    policy, x = rltrain.load("r"), np.zeros(1, np.float32)
    for only in np.eye(4, dtype=np.int8):
        inputs = ({"x": x, "action_mask": only},) if where == "observation" else (x, {"action_mask": only})
        assert policy.act(*inputs) == policy.act(*inputs, deterministic=False) == only.argmax()


def test_a_frame_stack_keeps_only_the_latest_mask():
    rollout = Parts("env=toy_envs:Masked wrappers.frame_stack.frames=3 env.num_envs=2").collect(20)
    assert [rollout.observation[name].shape[3:] for name in ("observation.x", "mask")] == [(3,), (1, 4)]


def test_a_mask_that_first_comes_after_reset_is_not_ignored():
    with pytest.raises(InputError, match="first reset did not give"):
        train("env=toy_envs:Masked env.kwargs.where=late total_steps=1")
