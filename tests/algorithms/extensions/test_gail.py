"""GAIL."""

import math

import numpy as np
import pytest
import torch
from by_hand import CPU, LINE, linear, numbers, rollout_of, samples_of, set_layer
from dataset_envs import Ledge, write_dataset
from gymnasium.spaces import Box
from harness import SMALL, Parts, record, train
from pytest import approx

from rltrain.algorithms.extensions.gail import Pairs
from rltrain.data.replay.storage import Storage, StorageLayout
from rltrain.maths.distributions import Categorical


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["", "algo.use_actions=false algo.observation_key=view algo.gradient_penalty_coef=0.01"]
)
def test_gail_learns_from_a_recording_without_the_tasks_reward(cli, options):
    record(cli, "algo=ppo env=toy_envs:Keyed algo.horizon=8 algo.lr=3e-3 total_steps=1000")
    inverted = "wrappers.mine={_target_:toy_envs:Doubled,factor:-1}"
    line = f"algo=gail env=toy_envs:Keyed {inverted} algo.horizon=8 algo.lr=1e-3 algo.discriminator_lr=3e-3 {options}"
    assert train(f"{line} algo.demonstrations=toy/expert total_steps=2000 eval.episodes=20")["eval_return"] == 1
    assert train(f"{line} algo.demonstrations=toy/expert total_steps=1000 algo.task_reward_share=1")["eval_return"] == 0


def test_a_student_that_learns_from_no_reward_refuses_gails(cli):
    result = cli("algo=distill env=CartPole algo.teacher=random algo.gail=true")
    assert result.code == 2 and "learns from no reward" in result.err


def test_the_discriminator_sees_actions_as_the_env_took_them(cli):
    env = "env=toy_envs:Strict env.kwargs.action=unbounded total_steps=1"
    train(f"{SMALL['ppo']} {env} run_dir=r")
    assert cli("eval r record=wide").code == 0
    gail = Parts(f"{SMALL['gail']} {env} algo.demonstrations=wide").algorithm.extensions.reward_transforms[0]
    assert gail.embed(torch.tensor([[5.0, 5.0]])).tolist() == [[1, 5]]
    assert "actions of dataset wide are" in cli(f"algo=gail {env} env.kwargs.action=box algo.demonstrations=wide").err


def linear_gail(*arguments, **keys):
    return linear("gail", *arguments, **keys).extensions.reward_transforms[0]


def softplus(x):
    return math.log(1 + math.exp(x))


def pairs(states, actions, alive=None):
    """Each is [batch, agents]."""
    observation = {"observation": torch.tensor(states)[..., None].float()}
    return Pairs(observation, torch.tensor(actions)[..., None], alive and torch.tensor(alive).bool())


def test_the_discriminators_loss_with_its_penalty():
    """f = 3 tanh(s + 2a), whose squared slope is 9 (1 − tanh²)² (1 + 4)."""
    gail = linear_gail(LINE, discriminator_hidden=[1], gradient_penalty_coef=0.1)
    set_layer(gail.discriminator.layers[0], [1.0, 2])
    set_layer(gail.discriminator.output, 3)
    expert = pairs([[0.1], [-0.5]], [[0.1], [0.0]])
    learner = pairs([[-0.2], [-2.1], [0.2]], [[0.0], [5.0], [0.0]])  # the env took an action of 1 for the 5
    loss, outputs = gail.discriminator_loss(expert, learner)

    on_expert = [math.tanh(0.3), math.tanh(-0.5)]
    on_learner = [math.tanh(-0.2), math.tanh(-0.1), math.tanh(0.2)]
    logistic = sum(softplus(-3 * x) for x in on_expert) / 2 + sum(softplus(3 * x) for x in on_learner) / 3
    penalty = sum(9 * (1 - x**2) ** 2 * 5 for x in on_expert) / 2
    expected = {
        "loss/discriminator": logistic,
        "loss/gradient_penalty": penalty,
        "train/discriminator_accuracy": (1 / 2 + 2 / 3) / 2,
    }
    assert numbers(outputs) == approx(expected, rel=1e-5)
    assert loss.item() == approx(logistic + 0.1 * penalty, rel=1e-5)
    (slope,) = torch.autograd.grad(outputs["loss/gradient_penalty"], gail.discriminator.output.weight)
    assert slope.item() == approx(2 * penalty / 3, rel=1e-5)


def test_the_discriminator_sees_choices_one_hot_and_leaves_out_absent_agents():
    gail = linear_gail(agents=2, discriminator_hidden=[])
    set_layer(gail.discriminator.output, [1.0, 2, -3])
    expert = pairs([[1, 9], [0, 1]], [[0, 0], [1, 1]], alive=[[1, 0], [1, 1]])  # f = 3, absent, −3, −2
    loss, outputs = gail.discriminator_loss(expert, pairs([[0, 9]], [[0, 0]], alive=[[1, 0]]))
    assert outputs["train/discriminator_accuracy"].item() == approx((1 / 3 + 0) / 2)
    assert loss.item() == approx((softplus(-3) + softplus(3) + softplus(2)) / 3 + softplus(2))
    nobody = pairs([[0, 0]], [[0, 0]], alive=[[0, 0]])
    assert gail.discriminator_loss(nobody, nobody)[0] == 0


@pytest.mark.parametrize(
    ("use_actions", "logits"), [(True, [1 + 2 * 0.5, -1 + 2 * -1]), (False, [1 + 2 * 3, -1 + 2 * 1])]
)
def test_the_reward_mixes_the_softplus_of_the_trained_discriminator_with_the_tasks(use_actions, logits):
    keys = {"discriminator_hidden": [], "discriminator_updates": 3, "discriminator_batch_size": 50}
    gail = linear_gail(LINE, agents=2, use_actions=use_actions, task_reward_share=0.25, **keys)
    alive = torch.tensor([[[True, False]] * 2])

    def column(*values):
        return torch.tensor(values).float().view(1, 2, 1, 1).expand(1, 2, 2, 1)

    def rollout(state, action, next_state):
        now, then = ({"observation": column(*each), "alive": alive} for each in (state, next_state))
        return rollout_of(now, column(*action), column(8, 4)[..., 0] * alive, then)

    gail.dataset = Storage(StorageLayout(gail.algorithm.spaces, 2, 2), CPU)
    gail.dataset.add(rollout((7, 7), (0.25, 0.25), (6, 6)))
    batches = []
    gail.discriminate = lambda *both: batches.append(both) or set_layer(gail.discriminator.output, [1.0, 2])
    reward = gail.algorithm.learning_reward(rollout((1, -1), (0.5, -4), (3, 1)))

    imitation = [softplus(logit) for logit in logits]
    assert reward.flatten().tolist() == approx([0.75 * imitation[0] + 2, 0, 0.75 * imitation[1] + 1, 0])
    assert gail.algorithm.counters["train/imitation_reward"].item() == approx(sum(imitation) / 4)
    expert, learner = (gail.features(each)[:, 0] for each in batches[-1])
    assert len(batches) == 3 and expert.tolist() == [[7, 0.25 if use_actions else 6]] * 50
    assert learner.unique(dim=0).tolist() == ([[-1, -1], [1, 0.5]] if use_actions else [[-1, 1], [1, 3]])


@pytest.mark.parametrize(
    ("own_schedule", "rate"), [(None, 4e-3 * 1.5), ("constant", 4e-3), ("linear", 3e-3), ("exponential", 2.828427e-3)]
)
def test_the_discriminators_rate_adapts_with_the_policys_unless_it_has_a_schedule(own_schedule, rate):
    keys = {"discriminator_lr": 4e-3, "discriminator_lr_schedule": own_schedule, "discriminator_lr_final": 2e-3}
    gail = linear_gail(lr=1e-3, lr_schedule="adaptive", **keys)
    gail.algorithm.advance(50, 100)
    gail.algorithm.adapt_rates(samples_of([0], [0], Categorical(torch.full((1, 1, 1, 1, 2), math.log(0.5)))))
    assert [optimizer.lr.item() for optimizer in gail.algorithm.optimizers] == approx([1.5e-3, rate, rate])


def test_the_discriminator_sees_integer_actions_rounded():
    gail = linear_gail(Box(0, 4, (1,), np.int64))
    assert gail.embed(torch.tensor([[[0.2]], [[0.3]], [[-3]]])).flatten().tolist() == [0, 0.5, -1]


def steps_that_end(last, terminated):
    """One env's steps, each of which leads to its entry of `last`."""
    then = {"observation": torch.tensor(last).float().view(-1, 1, 1, 1)}
    ended = torch.tensor(terminated).bool().view(-1, 1, 1)
    return rollout_of(then, torch.zeros_like(then["observation"]).long(), torch.zeros(ended.shape), terminated=ended)


@pytest.mark.parametrize("expert_terminates", [True, False])
def test_a_termination_earns_the_return_of_its_absorbing_state(expert_terminates):
    """f = 0 and g = s′. One step in two ends the expert's episodes, and two in ten the learner's."""
    gail = linear_gail(gamma=0.5, discriminator_hidden=[])
    dataset = Storage(StorageLayout(gail.algorithm.spaces, 4, 1), CPU)
    dataset.add(steps_that_end([0, 7, 0, 7], [0, expert_terminates] * 2))
    gail.use_dataset(dataset)
    set_layer(gail.ending_discriminator.output, 1)
    batches = []
    gail.discriminate = lambda *_: None
    gail.discriminate_endings = lambda *both: batches.append([each.unique().tolist() for each in both])
    gail.algorithm.learning_reward(steps_that_end([0] * 7, [0] * 7))
    reward = gail.algorithm.learning_reward(steps_that_end([1, 5, -2], [1, 0, 1])).flatten().tolist()

    if expert_terminates:
        first, last = ((0.5 + 0.25) * (math.log(1 + 2.5 * math.exp(g)) - math.log(2)) for g in (1, -2))
        assert reward == approx([first, 0, last], abs=1e-6) and batches[-1] == [[7], [-2, 1]]
    else:
        assert reward == approx([math.log(2)] * 3) and not batches


def test_gail_goes_to_the_goal_that_ends_its_experts_episodes_and_not_to_the_nearer_pit():
    write_dataset("toy/ledge-v0", Ledge(), lambda env: 2)
    line = "algo=gail env=dataset_envs:Ledge algo.demonstrations=toy/ledge preset=plain env.num_envs=8 algo.horizon=16"
    line += " algo.lr=3e-3 algo.epochs=4 algo.discriminator_lr=3e-3 algo.discriminator_hidden=[16] total_steps=4000"
    assert train(line)["eval_return"] == -4
