"""Replay for recurrent networks."""

import pytest
import torch
from by_hand import batch_of, linear, set_layer
from harness import Parts, slow, train
from pytest import approx
from torch.testing import assert_close

from rltrain.maths.returns import rescale_value, unscale_value
from rltrain.maths.trees import take, zero_where

MEMORY = "network.hidden=[8] network.memory={size:4,sequence_length:3,burn_in:2}"
FROZEN = f"{MEMORY} algo.warmup_steps=1e6 algo.buffer_size=30 env.num_envs=2 algo.horizon=2 preset=plain"
NEXT_STEP = "env=simulators:vector env.kwargs={env:toy_envs:Masked,mode:NextStep}"
CONTINUOUS = "env.kwargs.continuous=true algo.tau=0.1 algo.critic_lr=1e-2"


def acted(parts, steps):
    """The acting encoder's features of every observation and next observation, in the order of the storage."""
    encoder = parts.algorithm.acting_encoder()
    now, then = [], []
    for _ in range(steps):
        state = parts.collector.state
        rollout = parts.collect(1)
        parts.algorithm.replay.add(rollout)
        features, hidden = encoder.step(take(rollout.observation, 0), state)
        next_state = encoder.carry(hidden, rollout.action[0])
        assert_close(
            zero_where(rollout.done[0], next_state), {name: parts.collector.state[name] for name in next_state}
        )
        now.append(features)
        then.append(encoder.step(take(rollout.next_observation, 0), next_state)[0])
    return torch.cat(now).squeeze(1), torch.cat(then).squeeze(1)


@pytest.mark.parametrize(
    "line",
    [
        "algo=dqn network=gru env=CartPole env.max_episode_steps=4",
        "algo=dqn network=lstm env=toy_envs:Film algo.n_step=2",
        f"algo=qrdqn network=gru {NEXT_STEP}",
        "algo=sac network=lstm env=Pendulum env.max_episode_steps=4 network.memory.burn_in=0",
        "algo=td3 network=gru env=Pendulum env.max_episode_steps=4 algo.noise=ou",
        "algo=qmix network=gru env=toy_envs:Leavers algo.n_step=2",
    ],
)
@torch.no_grad()
def test_with_frozen_weights_replay_sees_what_acting_saw(line):
    parts = Parts(f"{FROZEN} {line}")
    now, then = acted(parts, 22)  # steps 14 to 43 are left, at their number % 30
    algorithm = parts.algorithm
    sampler, encoder = algorithm.sequences, algorithm.acting_encoder()
    ends = torch.tensor([14, 17, 28, 31, 37, 42, 43])
    batch = algorithm.gather(ends % 30, torch.ones(7))

    starts = torch.maximum(ends - 2 * (sampler.span - 1), 14 + ends % 2)
    numbers = (starts + 2 * (sampler.burn_in + torch.arange(3))[:, None]).flatten()
    _, further = sampler.transitions.with_further_steps(numbers % 30, torch.ones(21))
    present, staying = (each.get("alive", slice(None)) for each in (batch.observation, batch.next_observation))
    assert_close(encoder(batch.observation)[present], now[numbers][present])
    assert_close(encoder(batch.next_observation)[staying], then[numbers + 2 * further][staying])


def test_an_idle_step_has_no_weight_and_no_part_in_a_priority():
    parts = Parts(f"algo=dqn network=gru {FROZEN} {NEXT_STEP}")
    acted(parts, 10)
    batch = parts.algorithm.gather(torch.tensor([8, 14]), torch.tensor([1.0, 0.5]))  # steps 2 to 4, and 5 to 7
    assert batch.weight.view(3, 2).T.tolist() == [approx([1.2] * 3), approx([0, 0.6, 0.6])]
    errors = torch.tensor([[2.0, 99], [-2, 1], [2, -3]]).flatten()
    assert parts.algorithm.sequences.priorities(errors, batch).tolist() == approx([2, 2.9])


def test_no_gradient_reaches_the_burn_in_and_a_critic_starts_from_zeros():
    parts = Parts(f"algo=td3 network=gru {FROZEN} env=Pendulum")
    acted(parts, 10)
    td3 = parts.algorithm
    observation = td3.gather(torch.tensor([18]), torch.ones(1)).observation
    seen = observation["history"].observation["observation"].requires_grad_()
    (slope,) = torch.autograd.grad(td3.actor_encoder(observation)[-1].sum(), seen)
    assert (slope != 0).any(-1).flatten().tolist() == [False, False, True, True, True]

    before = [encoder(observation) for encoder in (td3.actor_encoder, td3.critics.encoder)]
    observation["history"].state["actor"] += 1
    assert not td3.actor_encoder(observation).equal(before[0]) and td3.critics.encoder(observation).equal(before[1])


def test_values_may_be_learned_rescaled():
    values = torch.tensor([-1e4, -3, 0, 1e-2, 3, 1e4])
    assert rescale_value(values)[4].item() == approx(1.003)
    assert_close(unscale_value(rescale_value(values)), values, rtol=1e-5, atol=1e-6)
    dqn = linear("dqn", value_rescaling=True)
    set_layer(dqn.target_q.layers[0], bias=1.003)
    assert dqn.loss(batch_of([0], [6.5], [0.5]), None)[1]["error"].item() == approx(-2.008)  # h(6.5 + 3/2)


@pytest.mark.parametrize(
    ("line", "solves"),
    [
        ("algo=dqn network=gru algo.target_every=50 algo.n_step=2 algo.prioritized=true", True),
        (f"algo=sac network=gru {CONTINUOUS} algo.alpha=0.1 algo.lr=3e-3", True),
        slow(f"algo=td3 network=lstm {CONTINUOUS} algo.lr=1e-3 total_steps=4000", True),
        ("algo=dqn network=mlp", False),
    ],
)
def test_only_a_recurrent_network_solves_the_recall_task(line, solves):
    memory = "network.memory={size:16,sequence_length:4,burn_in:3}" if solves else ""
    common = "env=toy_envs:Recall algo.lr=5e-3 algo.batch_size=64 algo.warmup_steps=400 algo.horizon=4"
    common += " algo.updates_per_step=0.25 total_steps=1400 eval.episodes=50"
    score = train(f"{common} {line} {memory} network.hidden=[32]")["eval_return"]
    assert score > 0.9 if solves else score < 0.7
