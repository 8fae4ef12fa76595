"""The DQN family, on MultiDiscrete and MultiBinary actions."""

import numpy as np
import pytest
import torch
from branch_envs import Dials
from by_hand import RANDOM, batch_of, linear, log, set_layer
from gymnasium.spaces import MultiDiscrete
from harness import SMALL, assert_resumes_exactly, slow, train
from pytest import approx
from recipes import LEARNING, keys
from torch import tensor

import rltrain

TWO_BY_TWO = MultiDiscrete([2, 2])


def transition(mask=None):
    """The action (0, 1) earns 1, with a discount of a half."""
    batch = batch_of([[0, 1]], [1.0], [0.5])
    return batch._replace(next_observation=batch.next_observation | ({"mask": tensor([mask])} if mask else {}))


@pytest.mark.parametrize(
    ("double", "mask", "following"),
    [(False, None, (7 + 5) / 2), (True, None, (3 + 1) / 2), (False, [[True, False], [True, True]], (3 + 5) / 2)],
)
def test_an_actions_value_is_the_mean_of_its_branches(double, mask, following):
    dqn = linear("dqn", TWO_BY_TWO, double=double)
    set_layer(dqn.q.layers[0], bias=[2.0, 1, 4, 8])
    set_layer(dqn.target_q.layers[0], bias=[3.0, 7, 5, 1])
    assert dqn.loss(transition(mask), None)[1]["error"].tolist() == [(2 + 8) / 2 - (1 + 0.5 * following)]
    assert dqn.state_value({"observation": torch.zeros(1, 1, 1)}, {}).item() == (2 + 8) / 2


def test_every_branch_of_c51_learns_the_mixture_of_the_best_options():
    c51 = linear("c51", TWO_BY_TWO, atoms=3, value_min=0, value_max=2)
    surely = {0: [30.0, 0, 0], 2: [0, 0, 30.0]}
    set_layer(c51.target_q.layers[0], bias=[*surely[0], *surely[2], *surely[0], *surely[0]])
    set_layer(c51.q.layers[0], bias=[*log(0.5, 0.3, 0.2), 0, 0, 0, 0, 0, 0, *log(0.1, 0.2, 0.7)])
    # The next return is 2 in one branch and 0 in the other, so the target is 1 or 2 with equal probability.
    assert c51.loss(transition(), None)[0].item() == approx(-sum(log(0.3, 0.2, 0.2, 0.7)) / 4)


def test_dueling_subtracts_each_branchs_own_mean():
    dqn = linear("dqn", TWO_BY_TWO, dueling=True)
    set_layer(dqn.q.value_layers[0], bias=10.0)
    set_layer(dqn.q.layers[0], bias=[1.0, 3, 20, 26])
    assert dqn.q({"observation": torch.zeros(1, 1)}).flatten().tolist() == [9, 11, 7, 13]


def test_each_branch_explores_on_its_own():
    dqn = linear("dqn", TWO_BY_TWO, epsilon=0.5)
    action, _ = dqn.act({"observation": torch.zeros(4000, 1, 1)}, {}, dqn.noise(RANDOM, 1, 4000)[0])
    assert action.float().mean((0, 1)).tolist() == approx([0.25, 0.25], abs=0.03)
    assert action.prod(-1).float().mean().item() == approx(0.25**2, abs=0.015)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dqn", "env.kwargs.masks=true"),
        ("c51", "env.kwargs.binary=true"),
        ("pqn", "algo.horizon=16"),
        slow("qrdqn", ""),
        slow("rainbow", "env.kwargs.masks=true"),
        slow("dqn", "network=gru network.memory={size:8,sequence_length:2,burn_in:0}"),
        slow("vdn", "env.kwargs.agents=2"),
        slow("qmix", "env.kwargs.agents=2 env.kwargs.binary=true"),
    ],
)
def test_every_dial_is_learned(name, options):
    line = keys(name, LEARNING | {"value_min": 0, "value_max": 2, "atoms": 13, "gamma": 0.5, "lr": 5e-3})
    steps = 6000 if name in ("pqn", "vdn", "qmix") else 1500
    result = train(f"{line} env=branch_envs:Dials {options} network.hidden=[32] total_steps={steps} eval.episodes=20")
    assert result["eval_return"] > 1.9


def test_a_recurrent_run_with_masks_resumes_exactly(capsys):
    memory = "network=gru network.memory={size:4,sequence_length:2,burn_in:1}"
    assert_resumes_exactly(
        f"{SMALL['rainbow']} algo.atoms=5 env=branch_envs:Dials env.kwargs.masks=true {memory}", capsys
    )


@pytest.mark.parametrize("options", [{"masks": True}, slow({"binary": True})], ids=str)
def test_the_export_chooses_as_the_policy_does(options, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    given = " ".join(f"env.kwargs.{key}=true" for key in options)
    train(f"{SMALL['dqn']} algo.dueling=true env=branch_envs:Dials {given} total_steps=64 run_dir=r")
    assert cli("export r out=policy.onnx").code == 0
    session, policy, env = onnxruntime.InferenceSession("policy.onnx"), rltrain.load("r"), Dials(**options)
    types = {"tensor(int8)": np.int8, "tensor(int64)": np.int64, "tensor(float)": np.float32}
    for seed in range(8):
        seen, _ = env.reset(seed=seed)
        parts = seen if isinstance(seen, dict) else {"observation": seen}
        inputs = {
            each.name: parts["action_mask" if "mask" in each.name else "observation"][None].astype(types[each.type])
            for each in session.get_inputs()
        }
        action = policy.act(seen)
        assert session.run(None, inputs)[0][0].tolist() == action.tolist()
        env.step(action)
