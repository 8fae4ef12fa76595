"""TD3+BC."""

import pytest
import torch
from by_hand import LINE, PLANE, batch_of, gradient, linear, seen, set_layer
from pytest import approx


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_with_q_linear_in_the_action_the_actor_settles_between_it_and_the_data(scale):
    """With Q = c(a + 2) and a data action of 0, the loss is flat where 2a = 2.5 / (a + 2), which is at a = 0.5."""
    td3bc = linear("td3bc", LINE, lr=0.02)
    set_layer(td3bc.critics.mlp.output, [0.0, scale], 2 * scale)
    for _ in range(250):
        td3bc.actor_step(seen(0), torch.zeros(1, 1))
    assert td3bc.act(seen(0), {}, None)[0].item() == approx(0.5, abs=1e-3)


def test_the_cloning_loss_is_a_mean_over_dimensions_and_no_gradient_passes_through_lambda():
    td3bc = linear("td3bc", PLANE)
    set_layer(td3bc.critics.mlp.output, [0.0, 1.0, 0.0], -4.0)
    loss, logs = td3bc.actor_loss(seen(0), torch.tensor([[1.0, 0.5]]))
    assert (logs["loss/cloning"].item(), loss.item()) == approx((0.625, 2.5 + 0.625))
    assert gradient(loss, td3bc.actor[1].output.bias) == approx([-2.5 / 4 - 1, -0.5])


def test_the_target_takes_the_lower_critic_at_the_target_actors_action_with_clipped_noise():
    td3bc = linear("td3bc", LINE)
    set_layer(td3bc.target_actor[1].output, bias=torch.tensor(0.25).atanh())
    set_layer(td3bc.target_critics.mlp.output, [[[0.0, 4.0]], [[0.0, 2.0]]])
    loss, _ = td3bc.critic_loss(batch_of([0.0], [1.0], [0.5]), torch.tensor([[10.0]]))
    assert loss.item() == approx(2 * (1 + 0.5 * 2 * 0.75) ** 2)
