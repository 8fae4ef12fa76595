"""FlashSAC."""

import math

import torch
from by_hand import CPU, HALF_LOG_2PI, LINE, batch_of, gradient, log, seen, set_layer, settings_of, spaces_of
from harness import OFF_POLICY, Parts
from pytest import approx, raises
from torch.testing import assert_close

from rltrain.errors import InputError
from rltrain.learner.build import build_algorithm
from rltrain.networks.layers import Linear
from rltrain.networks.unit_norm import BatchNorm
from rltrain.runtime.randomness import Random
from rltrain.runtime.ranks import Ranks

# The actor's second output, for which log σ = −10 + 6(1 + tanh x) is 0.
UNIT_STD = math.atanh(2 / 3)


def flashsac(**keys):
    """Its heads ignore their inputs, so their biases are the outputs. The policy is a standard normal."""
    run = settings_of("flashsac", **keys).changed({"network.hidden": [2]})
    algorithm = build_algorithm(run, spaces_of(LINE), CPU, Ranks())
    for critics in (algorithm.critics, algorithm.target_critics):
        set_layer(critics.mlp.output, 0, 0)
    set_layer(algorithm.actor.output, 0, [0, UNIT_STD])
    return algorithm


def target_of(algorithm, batch):
    """With uniform critics, the gradient of a logit is (1 / atoms − target) / 2."""
    loss, _ = algorithm.critic_loss(batch, torch.zeros(len(batch.reward), 1))
    (slopes,) = torch.autograd.grad(loss, algorithm.critics.mlp.output.bias)
    return (1 / algorithm.settings.atoms - 2 * slopes[0]).tolist()


def test_the_projection_fixes_rows_and_a_norms_gain_and_bias_together():
    network = flashsac().actor
    norm = network.blocks[0].narrow_norm
    set_layer(norm, [3.0, 0], [0, 4.0])
    set_layer(network.output, [[3.0, 4], [0, 2]], [7.0, 7])
    network.gain.data[:] = torch.tensor([0, 5.0])
    network.project()
    assert [*norm.weight[0].tolist(), *norm.bias[0].tolist()] == approx([0.849, 0, 0, 1.131], abs=1e-3)
    assert network.output.weight.flatten().tolist() == approx([0.6, 0.8, 0, 1])
    assert network.output.bias.tolist() == [[7, 7]] and network.gain[0].tolist() == approx([0, math.sqrt(2)])


def test_training_keeps_the_norms_but_does_not_project_the_targets():
    parts = Parts(f"algo=flashsac env=Pendulum {OFF_POLICY} algo.lr=0.1 algo.tau=0.3")
    parts.iterate(30)
    algorithm = parts.algorithm
    for module in [*algorithm.actor.modules(), *algorithm.critics.modules()]:
        if isinstance(module, Linear):
            assert_close(module.weight.norm(dim=-1), torch.ones(module.weight.shape[:2]))
    assert algorithm.target_critics.mlp.output.weight.norm(dim=-1).max() < 0.999
    assert not any(module.training for module in algorithm.modules())


def test_rewards_are_divided_by_their_returns_deviation_or_a_fifth_of_the_largest():
    def scale(returns):
        normalizer = flashsac().normalize_reward
        rewards = torch.tensor(returns)[:, None, None]
        normalizer.update(rewards, torch.ones_like(rewards).bool(), None, Ranks())
        return 1 / normalizer.scale().item()

    assert scale([4.0, -4] * 50) == approx(4)
    assert scale([50.0, -50] + [0.0] * 310) == approx(10)  # their standard deviation is 4


def test_a_terminal_reward_is_shared_between_its_two_atoms():
    target = target_of(flashsac(), batch_of([0.0], [0.25], [0.0]))
    assert target == approx([0.5 * (index in (52, 53)) for index in range(101)], abs=1e-5)


def test_the_target_is_the_whole_distribution_with_the_lower_mean_and_has_the_entropy_bonus():
    """The atoms are −5, 0 and 5. A minimum for each atom would give other numbers."""
    algorithm = flashsac(atoms=3, alpha=1 / HALF_LOG_2PI)
    set_layer(algorithm.target_critics.mlp.output, bias=[log(0.1, 0.8, 0.1), log(0.6, 1e-9, 0.4)])
    # The atoms move to 0.5 + 0.5 (z + 1), which are −1.5 and 3.5.
    assert target_of(algorithm, batch_of([0.0], [0.5], [0.5])) == approx([0.18, 0.42 + 0.12, 0.28], abs=1e-5)


def test_both_critics_normalise_states_and_next_states_as_one_batch():
    algorithm = flashsac()
    outputs = []
    for critics in (algorithm.critics, algorithm.target_critics):
        critics.mlp.input_norm.register_forward_hook(lambda _, __, output: outputs.append(output[:, 0, 0].tolist()))
    batch = batch_of([0.0, 0], [0.0, 0], [0.5, 0.5], state=[0, 0], next_state=[2, 2])
    algorithm.critic_loss(batch, torch.zeros(2, 1))
    assert outputs == [approx([-1, -1, 1, 1], abs=1e-4)] * 2
    assert algorithm.critics.mlp.input_norm.mean[0, 0] == approx(0.01) and not algorithm.actor.input_norm.mean.any()


def test_the_actor_normalises_with_the_next_states_and_alpha_follows_the_entropy():
    algorithm = flashsac(atoms=3)
    set_layer(algorithm.critics.mlp.output, bias=[log(0.1, 0.2, 0.7), log(0.2, 0.2, 0.6)])
    loss, logs = algorithm.actor_loss(seen(0, 0, 4, 4), torch.zeros(2, 1))
    assert logs["loss/actor"].item() == approx(-(2 + 0.01 * HALF_LOG_2PI))
    assert gradient(loss, algorithm.log_alpha) == approx([0.01 * (HALF_LOG_2PI + 0.478)], abs=1e-5)
    assert algorithm.actor.input_norm.mean.item() == approx(0.02)
    assert not any(norm.mean.any() for norm in algorithm.critics.modules() if isinstance(norm, BatchNorm))


def test_the_actor_goes_first_in_every_second_update():
    algorithm = flashsac()
    order = []
    algorithm.actor_step.before_call = lambda: order.append("actor")
    algorithm.critic_step.before_call = lambda: order.append("critic")
    with torch.no_grad():
        for number in range(3):
            algorithm.learn(batch_of([0.0, 0], [0.0, 0], [0.0, 0]), number)
    assert order == ["actor", "critic", "critic", "actor", "critic"]


def test_noise_is_held_for_one_number_of_steps_in_all_envs():
    algorithm = flashsac()
    observation = {"observation": torch.zeros(2, 1, 1)}
    state = algorithm.initial_state(2)
    actions = []
    with torch.no_grad():
        for noise in algorithm.noise(Random(0, CPU), 4000, 2):
            action, state = algorithm.act(observation, state, noise)
            actions.append(action.flatten())
    actions = torch.stack(actions)
    changes = actions[1:] != actions[:-1]
    lengths = changes[:, 0].nonzero().flatten().diff()
    assert torch.equal(changes[:, 0], changes[:, 1]) and (actions[:, 0] != actions[:, 1]).all()
    assert (lengths == 1).float().mean().item() == approx(0.631, abs=0.03) and lengths.max() == 16


def test_gails_reward_is_refused_since_its_returns_would_leave_the_atoms():
    with raises(InputError, match="GAIL's lie beyond"):
        Parts("algo=flashsac env=Pendulum algo.gail=true algo.demonstrations=swing/expert")
