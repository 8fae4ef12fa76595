"""What A2C and PPO share."""

import pytest
import torch
from by_hand import LINE, linear, rollout_of, samples_of, set_layer, value_is
from harness import SMALL, Parts, slow, train
from torch.testing import assert_close

from rltrain.maths.trees import take


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
@pytest.mark.parametrize(("terminate", "truncate", "target"), [(False, True, 5.5), (True, False, 1), (True, True, 1)])
def test_only_a_time_limit_bootstraps_and_from_the_true_last_observation(algo, terminate, truncate, target):
    kwargs = f"{{length:1,terminate:{terminate},truncate:{truncate}}}"
    parts = Parts(f"algo={algo} preset=plain env=toy_envs:Counter env.kwargs={kwargs} network.hidden=[] algo.gamma=0.9")
    value_is(parts, -95, 100)
    assert_close(parts.compute_advantages(parts.collect(3)).target, torch.full((3, 16, 1), float(target)))


@pytest.mark.parametrize(
    "line",
    [
        "algo=ppo env=Pendulum",
        "algo=ppo env=Pendulum algo.gsde=true algo.squash=true network=gru",
        "algo=ppo env=toy_envs:Masked network=lstm",
        "algo=mappo env=toy_envs:Leavers network=gru",
        "algo=ippo env=toy_envs:Leavers env.kwargs.continuous=true network=gru algo.share_weights=false",
    ],
)
def test_the_first_ratio_is_one(line):
    """Against what the policy was at each step of acting, after the normalisers and the state have moved on."""
    parts = Parts(f"{line} wrappers=mujoco env.num_envs=2 algo.horizon=6 env.max_episode_steps=5 algo.epochs=1")
    parts.iterate(2)
    algorithm, network = parts.algorithm, parts.algorithm.network
    acted, sample = [], network.head.sample
    network.head.sample = lambda *inputs: acted.append(network.head(*inputs[:2])) or sample(*inputs)
    rollout = parts.collect()
    samples = parts.compute_advantages(rollout)
    when_acting = torch.stack([policy.log_prob(action) for policy, action in zip(acted, rollout.action)])
    assert_close(samples.log_prob, when_acting, atol=1e-4, rtol=1e-4)

    algorithm.sequence_length = 3
    batch, prediction = algorithm.evaluate_minibatch(algorithm.sequences(samples), torch.arange(4))
    assert_close(prediction.policy.log_prob(batch.action), batch.log_prob, atol=1e-4, rtol=1e-4)


def test_observation_statistics_move_only_after_the_update_once_there_are_any():
    parts = Parts(f"{SMALL['ppo']} env=Pendulum")
    moments, update, counts = parts.algorithm.normalize_observation.by_name["vector"], parts.algorithm.update, []
    parts.algorithm.update = lambda rollout: counts.append(moments.count.item()) or update(rollout)
    parts.iterate(3)
    assert counts == [16, 16, 32]


def test_rewards_are_divided_by_the_standard_deviation_of_the_running_return():
    parts = Parts("algo=a2c env=toy_envs:Counter wrappers=mujoco env.num_envs=1 algo.horizon=2 algo.gamma=0.5")
    parts.iterate(3)
    expected = 1 / torch.tensor([1, 1.5, 1.75] * 2).std(correction=0)
    assert_close(parts.algorithm.normalize_reward(torch.ones(1)), expected[None])


@pytest.mark.parametrize("network", ["gru", "lstm"])
def test_a_truncated_recurrent_policy_bootstraps_from_its_state_before_the_reset(network):
    line = "env=toy_envs:Counter env.kwargs={terminate:false,truncate:true} env.num_envs=1 algo.gae_lambda=0"
    parts = Parts(f"{line} network={network} algo.horizon=5")
    rollout, model = parts.collect(), parts.algorithm.network
    samples, state = parts.compute_advantages(rollout), rollout.state
    for step in range(3):
        _, value, hidden, _ = model(take(rollout.observation, slice(step, step + 1)), state)
        assert_close(value[0], samples.value[step])
        state = model.carry(take(hidden, 0), rollout.action[step])
    last_value = model(take(rollout.next_observation, slice(2, 3)), state).value[0]
    assert_close(samples.target[2], 1 + 0.99 * last_value)
    assert_close(samples.value[3], samples.value[0])


def test_the_stored_action_is_not_clipped():
    parts = Parts("algo=a2c env=toy_envs:Strict env.kwargs.action=box algo.initial_log_std=2")
    assert parts.collect().action.abs().max() > 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "algo=a2c algo.lr=3e-3",
        "algo=sil algo.lr=3e-3 algo.imitation_batch_size=32 algo.imitation_updates=1",
        "algo=ppo algo.horizon=16",
        "algo=ppo algo.horizon=16 env.kwargs.continuous=true algo.lr=1e-3 algo.initial_log_std=-1.5",
        "algo=ppo algo.horizon=16 env.kwargs.continuous=true algo.lr=1e-3 algo.initial_log_std=-1 algo.squash=true",
        "algo=a2c algo.horizon=2 env.kwargs.continuous=true algo.gsde=true algo.initial_log_std=-3 algo.lr=4e-4",
    ],
)
def test_it_learns_to_answer_a_cue(line):
    assert train(f"env=toy_envs:Match {line} total_steps=5000 eval.episodes=20")["eval_return"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(("network", "solves"), [("gru", True), slow("lstm", True), ("mlp", False)])
def test_only_a_recurrent_network_solves_the_recall_task(network, solves):
    line = f"env=toy_envs:Recall network={network} algo.horizon=8 algo.epochs=4 algo.lr=3e-3 total_steps=3000"
    result = train(f"{line} eval.episodes=100")["eval_return"]
    assert result == 1 if solves else result < 0.7


@pytest.mark.parametrize(
    ("batch_size", "length", "sizes"),
    [(None, 4, [6]), (99, 1, [6]), (4, 1, [4, 4]), (5, 1, [5, 5]), (8, 4, [2, 2, 2]), (3, 4, [1] * 6)],
)
def test_minibatches_hold_whole_sequences_and_leave_none_out(batch_size, length, sizes):
    a2c = linear("a2c", batch_size=batch_size)
    a2c.sequence_length = length
    batches = a2c.minibatches(samples_of([0] * 6, [0] * 6))
    assert [len(batch) for batch in batches] == sizes and torch.cat(batches).unique().tolist() == [0, 1, 2, 3, 4, 5]


def test_a_sequence_is_consecutive_steps_of_one_env():
    a2c = linear("a2c")
    a2c.sequence_length = 2
    assert a2c.sequences(torch.arange(12).view(4, 3)).T.tolist() == [[0, 3], [1, 4], [2, 5], [6, 9], [7, 10], [8, 11]]


@pytest.mark.parametrize(("own_clip", "norms"), [(None, [0.6, 0.8]), (5, [1, 5]), (99, [1, 40])])
def test_the_critic_may_have_its_own_rate_and_clip(own_clip, norms):
    ppo = linear("ppo", LINE, lr=0.1, critic_lr=0.3, max_grad_norm=1, critic_max_grad_norm=own_clip)
    biases = ppo.network.head.mean.bias, ppo.network.value_head.bias
    optimizer = ppo.optimizer
    gradients = torch.autograd.grad(30 * biases[0] + 40 * biases[1], optimizer.parameters, materialize_grads=True)
    assert optimizer.step(optimizer.flatten(gradients)) == 50
    means = dict(zip(optimizer.parameters, optimizer.unflatten(optimizer.moments["mean"])))
    assert [10 * means[bias].item() for bias in biases] == pytest.approx(norms, rel=1e-5)
    assert [bias.item() for bias in biases] == pytest.approx([-0.1, -0.3], rel=1e-3)  # Adam's first step is its rate


def test_a_step_bootstraps_from_the_value_of_the_step_after_it():
    a2c = linear("a2c", gamma=0.5, gae_lambda=0)
    set_layer(a2c.network.value_head, 1)
    now, then = ({"observation": torch.tensor(each).view(4, 1, 1, 1)} for each in ([1.0, 2, 4, 8], [2.0, 4, 8, 16]))
    rollout = rollout_of(now, torch.zeros(4, 1, 1, 1).long(), torch.zeros(4, 1, 1), then)
    assert a2c.compute_advantages(rollout, rollout.reward).target.flatten().tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("line", "is_shared"),
    [
        ("env=toy_envs:Film network=impala_cnn", True),
        ("env=toy_envs:Film network=mlp", False),
        ("env=research_envs:Coin env.kwargs.picture=true network=impala_cnn", False),
    ],
)
def test_actor_and_critic_share_a_cnn_that_both_may_read(line, is_shared):
    network = Parts(f"{SMALL['a2c']} {line} env.backend=sync").algorithm.network
    assert (network.critic_torso is None) == is_shared


@pytest.mark.parametrize("shares", [False, True])
def test_by_default_advantages_are_normalised_only_in_shared_layers(shares):
    parts = Parts(f"{SMALL['ppo']} env=CartPole preset=none algo.share_torso={shares}")
    sequences = parts.algorithm.sequences(parts.compute_advantages(parts.collect()))
    batch, _ = parts.algorithm.evaluate_minibatch(sequences, torch.arange(16))
    assert (abs(batch.advantage.mean()) < 1e-5) == shares
    assert parts.plan.algo.value_coef == (0.1 if shares else 0.5)
