"""VDN."""

import torch
from by_hand import linear, set_layer
from harness import Parts, train
from pytest import approx

from rltrain.data.replay.samplers import Transitions

TWO_STEP = (
    "env=toy_envs:TwoStep algo.epsilon_schedule=constant algo.epsilon=1 algo.lr=5e-3 algo.lr_schedule=linear "
    "env.num_envs=8 algo.batch_size=128 algo.warmup_steps=400 algo.updates_per_step=0.125 algo.target_every=100 "
    "network.hidden=[32] total_steps=5000 env.backend=sync"
)


def team_batch(alive=(True, True), next_alive=(True, True), next_mask=None):
    """The agents see 1 and 2, take the actions 0 and 1, and then see 3 and −4."""
    now = {"observation": torch.tensor([[[1.0], [2]]]), "alive": torch.tensor([alive])}
    then = {"observation": torch.tensor([[[3.0], [-4]]]), "alive": torch.tensor([next_alive])}
    then |= {"mask": torch.tensor(next_mask).view(1, 2, 1, 2)} if next_mask else {}
    return Transitions(now, torch.tensor([[[0], [1]]]), torch.ones(1), torch.tensor([0.5]), then, torch.ones(1))


def with_values(algorithm):
    """Q(s) = (s, −s), and Q′(s) = (10 + s, 20 + s)."""
    algorithm.q.layers[0].weight.data[0, :, 0] = torch.tensor([1.0, -1])
    algorithm.target_q.layers[0].weight.data[0, :, 0] = 1
    set_layer(algorithm.target_q.layers[0], bias=[10.0, 20])
    return algorithm


def test_the_team_has_one_error_from_the_sum_of_its_present_agents_values():
    vdn = with_values(linear("vdn", agents=2))

    def error(**options):
        loss, outputs = vdn.loss(team_batch(**options), None)
        assert loss.item() == approx(outputs["error"].item() ** 2)
        return outputs["error"].item()

    assert error() == (1 - 2) - (1 + 0.5 * (13 + 16))
    assert error(next_mask=[False, True, True, True]) == (1 - 2) - (1 + 0.5 * (23 + 16))
    assert error(next_alive=(False, True)) == (1 - 2) - (1 + 0.5 * 16)
    assert error(alive=(False, True), next_alive=(False, True)) == -2 - (1 + 0.5 * 16)


def test_a_teams_transition_has_its_mean_reward_and_continues_while_any_agent_does():
    parts = Parts("algo=vdn env=toy_envs:Leavers algo.gamma=0.5 algo.n_step=2 algo.warmup_steps=0 algo.batch_size=2")
    vdn = parts.algorithm
    vdn.replay.add(rollout := parts.collect(4))
    batch = vdn.gather(torch.arange(4), torch.ones(4))
    assert batch.reward.tolist() == [1.5, 1.25, 0.75, 0.5] and batch.discount.tolist() == [0.25, 0.25, 0.25, 0.5]
    assert batch.next_observation["alive"].tolist() == [[False, True]] * 4
    assert rollout.count_transitions() == 4


def test_agents_that_see_the_same_can_act_apart():
    q = Parts("algo=vdn env=toy_envs:Neighbours").algorithm.q
    first, second = q({"observation": torch.zeros(1, 2, 1)})[0]
    assert not first.equal(second)


def test_vdn_cannot_represent_the_better_game():
    assert train(f"algo=vdn {TWO_STEP}")["eval_return"] == 7
