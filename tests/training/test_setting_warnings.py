"""Settings that are allowed, but doubtful."""

import pytest
from harness import SMALL, train


@pytest.mark.parametrize(
    ("algo", "line", "warning"),
    [
        ("dqn", "algo.priority_alpha=0.3", "algo.priority_alpha has no effect while prioritized is off."),
        ("dqn", "algo.epsilon_schedule=constant algo.epsilon_span=0.5", "algo.epsilon_span has no effect"),
        ("dqn", "algo.tau=0.005 algo.target_every=500", "lag by about 100,000 steps"),
        ("dqn", "algo.warmup_steps=24", "nothing is learned"),
        ("rainbow", "algo.noisy=false", "nothing explores"),
        ("rainbow", "", None),
        ("a2c", "algo.share_weights=false", "algo.share_weights has no effect"),
        ("a2c", "checkpoint.replay=false", "a2c has no replay"),
        ("a2c", "+wrappers.sticky_actions={}", "wrappers.sticky_actions has no effect"),
        ("a2c", "wrappers.sticky_actions.probability=0.25", None),
        ("a2c", "env=Pendulum algo.gsde=true algo.gsde_every=9", "acts as 8"),
        ("iac", "env=toy_envs:Leavers network.agent_embedding=4", "each agent has its own weights"),
    ],
)
def test_a_doubtful_setting_gets_one_warning(algo, line, warning, capsys):
    train(f"{SMALL[algo]} total_steps=24 {line}")
    found = [text for text in capsys.readouterr().out.splitlines() if text.startswith("warning")]
    assert [warning in text for text in found] == [True] * bool(warning)


def test_the_banner_names_the_extensions_that_a_preset_turns_on(capsys):
    train("algo=dqn env=CartPole total_steps=1")
    assert "dqn (double, 5-step), preset dqn/CartPole" in capsys.readouterr().out
