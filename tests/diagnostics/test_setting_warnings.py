"""Settings that are allowed, but doubtful."""

from functools import cache

import pytest
from harness import SMALL, settings, train

from rltrain.errors import InputError


@pytest.mark.parametrize(
    ("algo", "line", "warning"),
    [
        ("dqn", "algo.priority_alpha=0.3", "prioritized is off"),
        ("dqn", "algo.epsilon_schedule=constant algo.epsilon_span=0.5", "algo.epsilon_span has no effect"),
        ("ppo", "algo.adaptive_kl=0.02 algo.lr_schedule=cosine", "lr_schedule is cosine"),
        ("ppo", "algo.adaptive_kl=0.02 algo.lr_schedule=adaptive", None),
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
        ("a2c", "algo.entropy_coef_schedule=linear", "no effect while entropy_coef starts and ends at 0."),
        ("ppo", "network=gru algo.horizon=16 algo.batch_size=24", "algo.batch_size=24 acts as 16."),
    ],
)
def test_a_doubtful_setting_gets_one_warning(algo, line, warning, capsys):
    train(f"{SMALL[algo]} total_steps=24 {line}")
    found = [text for text in capsys.readouterr().out.splitlines() if text.startswith("warning")]
    assert [warning in text for text in found] == [True] * bool(warning)


def test_the_banner_names_the_extensions_that_a_preset_turns_on(capsys):
    train("algo=dqn env=CartPole total_steps=1")
    assert "dqn (double, 5-step), preset dqn/CartPole" in capsys.readouterr().out


@cache
def defaults(line):
    return settings(f"preset=plain {line}")


def algo_with(line, keys):
    return defaults(line).changed({f"algo.{key}": value for key, value in keys.items()}).algorithm()


@pytest.mark.parametrize(
    ("algo", "key", "working", "idle"),
    [
        ("a2c", "entropy_coef_schedule", {"entropy_coef_schedule": "cosine", "entropy_coef": 0.1}, {"entropy_coef": 0}),
        ("a2c", "lr_schedule", {"lr_schedule": "exponential", "lr": 0.1}, {"lr_final": 0.1}),
        ("a2c", "rmsprop_alpha", {}, {"optimizer": "adam"}),
        ("a2c", "critic_max_grad_norm", {}, {"value_coef": 0}),
        ("a2c", "critic_heads", {"critic": "transformer"}, {"critic": "state"}),
        ("ppo", "adam_betas", {}, {"optimizer": "rmsprop"}),
        ("ppo", "recompute_advantage", {}, {"epochs": 1}),
        ("ppo", "value_clip_range", {}, {"value_coef": 0}),
        ("ppo", "adaptive_kl", {"lr_schedule": "adaptive"}, {"lr_schedule": "linear"}),
        (
            "gail",
            "discriminator_lr_final",
            {"discriminator_lr_schedule": "linear"},
            {"discriminator_lr_schedule": None},
        ),
        ("sil", "imitation_value_coef", {}, {"imitation_updates": 0}),
        ("sil", "priority_beta", {}, {"priority_alpha": 0}),
        ("dqn", "priority_beta", {"prioritized": True}, {"priority_alpha": 0}),
        ("dqn", "epsilon_span", {}, {"epsilon": 0.05}),
        ("dqn", "loss", {}, {"categorical": True}),
        ("td3", "noise_dt", {"noise": "ou"}, {"noise": "gaussian"}),
        ("td3", "noise", {}, {"noise_sigma": 0}),
        ("td3", "target_noise_clip", {}, {"target_noise": 0}),
    ],
)
def test_a_key_that_another_leaves_without_effect(algo, key, working, idle):
    assert key not in algo_with(f"algo={algo}", working).unused_keys()
    assert key in algo_with(f"algo={algo}", working | idle).unused_keys()


@pytest.mark.parametrize(
    ("line", "keys", "warning"),
    [
        ("algo=ppo network=gru", {"batch_size": 40}, "acts as 32"),
        ("algo=ppo network=gru", {"batch_size": 5}, "acts as 16"),
        ("algo=ppo network=gru", {"batch_size": 48}, None),
        ("algo=ppo network=gru", {"batch_size": 257}, None),
        ("algo=ppo network=gru", {"horizon": 25}, "flow back 5 steps"),
        ("algo=ppo network=gru", {"horizon": 18}, None),
        ("algo=ppo network=gru network.memory.sequence_length=25", {"horizon": 25}, None),
        ("algo=ppo", {"horizon": 25, "batch_size": 7}, None),
        ("algo=dqn", {"tau": 0.5, "target_every": 51}, "lag by about 102 steps"),
        ("algo=dqn", {"tau": 0.5, "target_every": 50}, None),
        ("algo=dqn", {"epsilon": 0}, None),
        ("algo=dqn", {"epsilon_final": 0}, None),
        ("algo=dqn", {"epsilon": 0, "epsilon_schedule": "constant"}, "nothing explores"),
        ("algo=dqn", {"warmup_steps": 2000}, "nothing is learned"),
    ],
)
def test_a_doubtful_value_in_a_run_of_2000_steps_on_two_envs(line, keys, warning):
    found = algo_with(line, keys).warnings(2000, defaults(line).network, 2)
    assert [warning in text for text in found] == [True] * bool(warning)


def test_a_horizon_that_leaves_a_memory_single_steps_is_refused():
    with pytest.raises(InputError, match=r"horizon=17 should be a multiple"):
        train("algo=ppo network=gru algo.horizon=17")
