"""QR-DQN."""

import pytest
from by_hand import batch_of, gradient, linear, numbers, set_layer
from pytest import approx


def test_the_quantile_loss_has_its_papers_value():
    qrdqn = linear("qrdqn", quantiles=2)
    set_layer(qrdqn.q.layers[0], bias=[0.0, 2, 9, 9])
    set_layer(qrdqn.target_q.layers[0], bias=[-9.0, 7, 0, 6])  # the second action is best on average, not at its top
    loss, outputs = qrdqn.loss(batch_of([0], [1.0], [0.5], weight=[0.4]), None)

    # θ = (0, 2) at the levels ¼ and ¾, against the targets (1, 4).
    assert loss.item() == approx(0.4 * ((0.25 * 0.5 + 0.25 * 3.5) / 2 + (0.25 * 0.5 + 0.75 * 1.5) / 2))
    assert gradient(loss, qrdqn.q.layers[0].bias) == approx([0.4 * -0.25, 0.4 * (0.25 - 0.75) / 2, 0, 0])
    assert numbers(outputs)["train/mean_q"] == 1 and outputs["error"].tolist() == [1 - 2.5]


@pytest.mark.parametrize(("double", "error"), [(False, 2 - 5), (True, 2 - 1)])
def test_double_picks_the_next_action_by_the_online_mean(double, error):
    qrdqn = linear("qrdqn", quantiles=2, double=double)
    set_layer(qrdqn.q.layers[0], bias=[2.0, 2, -5, 3])
    set_layer(qrdqn.target_q.layers[0], bias=[1.0, 1, 5, 5])
    assert qrdqn.loss(batch_of([0], [0.0], [1.0]), None)[1]["error"].item() == error
