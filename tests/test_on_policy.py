"""A2C, PPO and self-imitation."""

import math

import pytest
import torch
from harness import SMALL, Parts, train
from torch.testing import assert_close

from rltrain.engine.randomness import Random
from rltrain.maths.trees import take


def value_is(parts, slope, offset):
    """With no hidden layers, V is a line in the observation."""
    head = parts.algorithm.network.value_head
    head.weight.data.fill_(slope)
    head.bias.data.fill_(offset)


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
@pytest.mark.parametrize(("terminate", "truncate", "target"), [(False, True, 5.5), (True, False, 1), (True, True, 1)])
def test_only_a_time_limit_bootstraps_and_from_the_true_last_observation(algo, terminate, truncate, target):
    kwargs = f"{{length:1,terminate:{terminate},truncate:{truncate}}}"
    parts = Parts(f"algo={algo} env=toy_envs:Counter env.kwargs={kwargs} network.hidden=[] algo.gamma=0.9")
    value_is(parts, -95, 100)
    assert_close(parts.compute_advantages(parts.collect(3)).target, torch.full((3, 16, 1), float(target)))


def test_an_odd_rollout_and_equal_advantages_stay_finite():
    parts = Parts("env=toy_envs:Counter env.kwargs.length=1 env.num_envs=1 algo.horizon=65 algo.batch_size=64")
    batches = parts.algorithm.minibatches(parts.algorithm.sequences(parts.compute_advantages(parts.collect())))
    assert [len(batch) for batch in batches] == [64, 64] and len(torch.cat(batches).unique()) == 65
    parts.iterate()
    assert parts.weights().isfinite().all()


def test_the_clipped_surrogate_has_its_papers_value():
    parts = Parts("env=toy_envs:Counter env.num_envs=4 algo.horizon=1 algo.normalize_advantage=false")
    samples = parts.compute_advantages(parts.collect())
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([1.0, 1, -1, -1])
    samples = samples._replace(log_prob=samples.log_prob - ratio.log().view(1, 4, 1), advantage=advantage.view(1, 4, 1))
    _, metrics = parts.algorithm.loss(samples, torch.arange(4))
    assert metrics["loss/actor"].item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4, abs=1e-6)
    assert metrics["train/clip_fraction"].item() == 1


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


def test_observation_statistics_move_only_after_the_update():
    parts = Parts(f"{SMALL['ppo']} env=Pendulum")
    moments, update, counts = parts.algorithm.normalize_observation.by_field["vector"], parts.algorithm.update, []
    parts.algorithm.update = lambda rollout: counts.append(moments.count.item()) or update(rollout)
    parts.iterate(2)
    assert counts == [0, 16]


def test_rewards_are_divided_by_the_spread_of_the_running_return():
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
        _, value, memories = model(take(rollout.observation, slice(step, step + 1)), state)
        assert_close(value[0], samples.value[step])
        state = model.carry(take(memories, 0), rollout.action[step])
    last_value = model(take(rollout.next_observation, slice(2, 3)), state).value[0]
    assert_close(samples.target[2], 1 + 0.99 * last_value)
    assert_close(samples.value[3], samples.value[0])


def test_the_stored_action_is_not_clipped():
    parts = Parts("algo=a2c env=toy_envs:Strict env.kwargs.action=box algo.initial_log_std=2")
    assert parts.collect().action.abs().max() > 2


def test_gsde_holds_each_envs_noise_and_has_the_variance_that_it_claims():
    algorithm = Parts("env=Pendulum preset=none algo.gsde=true algo.gsde_every=3").algorithm
    head, random = algorithm.network.head, Random(0, torch.device("cpu"))
    noise = algorithm.noise(random, 7, 2)
    assert [noise[step].equal(noise[step + 1]) for step in range(6)] == [True, True, False] * 2
    assert not noise[0, 0].equal(noise[0, 1]) and (head.log_std == -2).all()
    features = torch.randn(1, 1, 64, requires_grad=True)
    variance = (features**2).sum() * math.exp(-4) + 1e-6
    assert_close((2 * head(features, None).log_std).exp().sum(), variance)
    assert head.sample(features, None, algorithm.noise(random, 1, 20_000)[0]).var().item() == pytest.approx(
        variance.item(), rel=0.05
    )
    assert torch.autograd.grad(head(features, None).log_std.sum(), features, allow_unused=True) == (None,)


OPTIONS = {
    "ppo": "entropy_coef=0.1 value_coef=2 clip_range=0.001 value_clip_range=0.001 target_kl=1e-9 "
    "critic_lr=1e-5 squash=true gae_lambda=0.1 gamma=0.5 lr_schedule=cosine "
    "gsde=true recompute_advantage=true bounds_coef=1 normalize_advantage=false lr_schedule=adaptive "
    "optimizer=rmsprop max_grad_norm=null share_torso=true initial_log_std=-1 optimizer_eps=0.1",
    "a2c": "normalize_advantage=true batch_size=4 entropy_coef=0.1 gsde=true",
    "sil": "imitation_updates=1 imitation_entropy_coef=1 imitation_value_coef=1 advantage_clip=null priority_alpha=0.1 "
    "priority_beta=1",
    "td3": "critic_lr=0.01 num_critics=3 actor_delay=1 target_noise=1 target_noise_clip=0.01 noise=ou "
    "noise_sigma=0.5 n_step=3 prioritized=true tau=0.5 max_grad_norm=0.01",
    "sac": "alpha=0.1 learn_alpha=false target_entropy=5 critic_lr=0.01 n_step=3 prioritized=true",
    "dqn": "loss=squared double=true target_every=1000 epsilon_span=5 tau=0.1 n_step=2",
}


@pytest.mark.parametrize("algo", OPTIONS)
def test_every_option_changes_what_is_learned(algo):
    def weights(option=""):
        env = "env.kwargs.action=box" if algo != "dqn" else "algo.target_every=8"
        parts = Parts(f"{SMALL[algo]} env=toy_envs:Strict {env} env.backend=sync total_steps=64 algo.lr=0.05 {option}")
        if algo == "ppo":
            parts.algorithm.network.head.mean.bias.data.fill_(1.5)  # beyond the soft bound
        parts.iterate(64 // (parts.plan.algo.horizon * parts.plan.num_envs))
        return parts.weights()

    plain = weights()
    assert plain.equal(weights())
    assert [option for option in OPTIONS[algo].split() if plain.equal(weights(f"algo.{option}"))] == []


def test_the_adaptive_rate_moves_once_an_epoch_however_many_agents():
    line = "algo=ippo env=toy_envs:Neighbours env.kwargs.agents=3 algo.share_weights=false algo.horizon=4 algo.epochs=2"
    metrics = Parts(f"{line} algo.lr=1e-5 algo.lr_schedule=adaptive").iterate()
    assert metrics["train/lr"] == pytest.approx(1e-5 * 1.5**2)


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


@pytest.mark.parametrize(("network", "solves"), [("gru", True), ("lstm", True), ("mlp", False)])
def test_only_memory_solves_recall(network, solves):
    line = f"env=toy_envs:Recall network={network} algo.horizon=8 algo.epochs=4 algo.lr=3e-3 total_steps=3000"
    result = train(f"{line} eval.episodes=100")["eval_return"]
    assert result == 1 if solves else result < 0.7


SIL = "algo=sil env=toy_envs:Counter network.hidden=[] algo.gamma=0.5 env.num_envs=1 algo.horizon=2"


@pytest.mark.parametrize(("truncate", "returns"), [(False, [1.75, 1.5, 1]), (True, [2.75, 3.5, 5])])
def test_sil_stores_the_returns_of_finished_episodes(truncate, returns):
    parts = Parts(f"{SIL} env.kwargs={{terminate:{not truncate},truncate:{truncate}}}")
    value_is(parts, 0, 8)
    with torch.no_grad():
        for _ in range(4):
            parts.algorithm.store_episodes(parts.collect())
    replay = parts.algorithm.replay
    assert replay.notes["return"][:6].tolist() == returns * 2
    assert (replay.priorities[torch.arange(8)] > 0).tolist() == [True] * 6 + [False] * 2


def test_sil_draws_old_returns_at_the_present_scale_of_rewards():
    parts, drawn = Parts(f"{SIL} wrappers.normalize_reward={{}}"), []
    sil, variance = parts.algorithm, parts.algorithm.normalize_reward.moments.variance
    sil.imitate = lambda observation, action, returns, weight: drawn.append(returns) or {"advantage": returns}
    with torch.no_grad():
        variance.fill_(4)
        for _ in range(2):
            sil.update(parts.collect())
        variance.fill_(100)
        sil.update(parts.collect())
    assert drawn[-1].round(decimals=4).unique().tolist() == pytest.approx([0.1, 0.15, 0.175])


def test_two_optimisers_cannot_share_a_weight():
    algorithm = Parts(SMALL["a2c"]).algorithm
    with pytest.raises(ValueError, match="only one optimiser"):
        algorithm.optimize(algorithm.network.critic_parameters())


@pytest.mark.parametrize(("only_rewarded", "episodes"), [(False, 2), (True, 0)])
def test_sil_keeps_episodes_without_reward_unless_asked(only_rewarded, episodes):
    line = f"{SIL} wrappers.mine={{_target_:toy_envs:Doubled,factor:-1}} algo.only_rewarded={only_rewarded}"
    assert Parts(line).iterate(3)["train/episodes_stored"] == episodes


def test_the_sil_loss_has_its_papers_value_and_no_cap_on_rare_actions():
    parts = Parts(SIL)
    value_is(parts, 0, 1)
    logits = parts.algorithm.network.head.logits
    logits.bias.data[0] = torch.tensor([0.0, 20.0])
    returns, weight = torch.tensor([1.5, 4.0, 0.0]), torch.tensor([1.0, 0.5, 1.0])
    action = torch.zeros(3, 1, dtype=torch.int64)
    loss, outputs = parts.algorithm.imitation_loss({"vector": torch.zeros(3, 1)}, action, returns, weight)
    assert outputs["advantage"].tolist() == [0.5, 1, 0] and outputs["train/valid_samples"] == 2
    assert loss.item() == pytest.approx((0.5 * 20 + 0.005 * 0.125 + 0.5 * (20 + 0.005 * 2.5)) / 64)
    assert_close(torch.autograd.grad(loss, logits.bias)[0], torch.tensor([[-1 / 64, 1 / 64]]))


def test_the_adaptive_rate_sees_the_step_of_a_single_full_batch():
    line = "env=toy_envs:Match algo.horizon=32 algo.batch_size=null algo.epochs=1 algo.lr=1e-2 algo.adaptive_kl=1e-5"
    assert Parts(f"{line} algo.lr_schedule=adaptive").iterate()["train/lr"] == pytest.approx(1e-2 / 1.5)
