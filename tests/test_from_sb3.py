"""The page for users of Stable-Baselines3 agrees with that library itself, and so do the hints for its names."""

import csv
import inspect
import re
import shlex
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import stable_baselines3 as sb3
import torch
from harness import QUICK, ROOT, rows
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from test_docs import commands, save_files

from rltrain.config.keys import flatten
from rltrain.runs.folder import RunFolder
from rltrain.sb3_names import KEYS

PAGE = "docs/how-to/from-sb3.md"
PAIRS = re.findall(r"(?m)^# (\w+\(.*\))\.learn\((.*)\)\nrltrain (.*)", (ROOT / PAGE).read_text())


def settings_of(model):
    """Read our keys off a model that Stable-Baselines3 has built."""
    policy = model.policy
    is_on_policy = isinstance(model, sb3.PPO | sb3.A2C)
    optimizer = getattr(policy, "critic", policy).optimizer
    found = {
        "env.id": model.get_env().envs[0].spec.id,
        "env.num_envs": model.n_envs,
        "wrappers": {},
        "network.hidden": policy.net_arch["pi"] if is_on_policy else policy.net_arch,
        "network.activation": policy.activation_fn.__name__.lower(),
        "algo.lr": model.lr_schedule(0),
        "algo.lr_schedule": "constant",
        "algo.optimizer": type(optimizer).__name__.lower(),
        "algo.optimizer_eps": optimizer.defaults["eps"],
        "algo.max_grad_norm": getattr(model, "max_grad_norm", None),
        "algo.gamma": model.gamma,
    }
    if is_on_policy:
        names = ["ent_coef", "vf_coef", "gae_lambda", "normalize_advantage", "use_sde"]
        found |= {"algo.horizon": model.n_steps}
    else:
        names = ["batch_size", "buffer_size", "learning_starts", "tau"]
        period = model.train_freq.frequency
        found |= {"algo.horizon": period, "algo.updates_per_step": model.gradient_steps / period}
        found |= {"algo.n_step": model.n_steps}
    if isinstance(model, sb3.PPO):
        names += ["batch_size", "n_epochs", "clip_range_vf", "target_kl"]
        found |= {"algo.clip_range": model.clip_range(0), "algo.recompute_advantage": False, "algo.bounds_coef": 0}
    if isinstance(model, sb3.DQN):
        names += ["target_update_interval", "exploration_initial_eps", "exploration_final_eps", "exploration_fraction"]
        found |= {"algo.double": False, "algo.loss": "huber"}
    if isinstance(model, sb3.SAC):
        found |= {"algo.alpha": model.log_ent_coef.exp().item(), "algo.learn_alpha": model.ent_coef == "auto"}
    if isinstance(model, sb3.TD3):
        names += ["policy_delay", "target_policy_noise", "target_noise_clip"]
        found |= {"algo.noise_sigma": model.action_noise or 0, "algo.num_critics": model.critic.n_critics}
    return found | {KEYS[name].split()[-1]: getattr(model, name) for name in names}


@pytest.mark.parametrize(("call", "steps", "line"), PAIRS, ids=[call[:3] for call, _, _ in PAIRS])
def test_a_command_has_the_settings_of_the_call_above_it(call, steps, line, cli):
    expected = settings_of(eval(call, vars(sb3))) | {"total_steps": int(steps)}
    assert cli(f"{line} threads=1 compile=false stop_at_step=1 run_dir=r").code == 75
    stored = flatten(RunFolder("r").read_config())
    assert len(PAIRS) == 5 and {key: stored[key] for key in expected} == expected


def test_a_saved_model_scores_what_it_scores_in_its_own_library(cli, monkeypatch):
    trained_on = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = sb3.PPO("MlpPolicy", trained_on, n_steps=64, n_epochs=1, seed=0).learn(64)
    with torch.no_grad():
        model.policy.action_net.weight *= 200  # so that its actions depend on the normaliser
    model.save("model.zip")
    trained_on.save("vec_normalize.pkl")
    save_files(PAGE)
    monkeypatch.delitem(sys.modules, "sb3_model", raising=False)
    scoring, training = [line for line in commands(PAGE) if "sb3_model" in line]
    assert cli(f"{scoring} episodes=2 threads=1 out=scores.csv").code == 0
    episodes = list(csv.DictReader(Path("scores.csv").read_text().splitlines()))[:2]
    for episode in episodes:
        env = VecNormalize.load("vec_normalize.pkl", make_vec_env(lambda: gym.make("Pendulum-v1")))
        env.training = env.norm_reward = False
        env.seed(int(episode["seed"]))
        observation, total = env.reset(), 0.0
        for _ in range(200):
            observation, reward, _, _ = env.step(model.predict(observation, deterministic=True)[0])
            total += float(reward[0])
        assert episode["policy"] == "act" and float(episode["return"]) == pytest.approx(total, rel=1e-4)
    assert cli(f"{training} {QUICK} algo.horizon=4 total_steps=1 eval.max_steps=5 run_dir=r").code == 0
    assert any("baseline/act/return" in row for row in rows("r"))


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("algo=sac algo.gradient_steps=2", "use algo.updates_per_step (gradient_steps divided by"),
        ("algo=sac algo.ent_coef=0.1", "use algo.alpha."),
        ("algo=ppo algo.ent_coef=0.1", "use algo.entropy_coef."),
        ("algo=dqn algo.n_steps=3", "use algo.n_step."),
        ("algo=ppo algo.n_steps=3", "use algo.horizon."),
        ("algo=sac algo.use_sde=true", "This algorithm has no algo.gsde"),
        ("algo=ppo gamma=0.9", "use algo.gamma."),
        ("algo=ppo env.n_envs=4", "use env.num_envs."),
        ("algo=ppo policy_kwargs.net_arch.vf=[8]", "use network.critic_hidden."),
        ("algo=ppo algo.policy_kwargs.optimizer_kwargs.weight_decay=0.1", "algo.weight_decay"),
        ("algo=ppo --n-timesteps 100", "use total_steps."),
        ("--algo ppo", "Write algo=VALUE."),
        ("algo=ppo algo.epoch=3", "Did you mean epochs?"),
    ],
)
def test_their_name_gets_a_hint_that_names_our_key(line, hint, cli):
    result = cli(f"env=Pendulum {line}")
    assert result.code == 2 and hint in result.err and result.err.count("\n") == 1


def test_every_hint_names_a_key_and_every_argument_that_has_a_key_has_a_hint(cli):
    helps = " ".join(cli(f"algo={name} --help").out for name in ("ppo", "dqn", "td3", "tqc"))
    reference = (ROOT / "docs/reference/keys.md").read_text() + helps
    ours = {key for keys in KEYS.values() for key in keys.split() if not key.startswith(("wrappers.", "network"))}
    assert [
        key for key in ours if not re.search(rf"[` ]{re.escape(key)}[` ]", f" {reference}".replace("\n", " "))
    ] == []
    for key in {key for key in KEYS.values() if key.startswith("network.") and "memory" not in key}:
        assert "unknown key" not in cli(f"algo=ppo env=Pendulum {shlex.quote(key)}=null --cfg job").err
    theirs = {
        name
        for algo in ("PPO", "A2C", "DQN", "SAC", "TD3")
        for name in inspect.signature(getattr(sb3, algo)).parameters
    }
    assert theirs - KEYS.keys() == {
        *("env", "seed", "device", "policy_kwargs", "replay_buffer_kwargs", "verbose", "stats_window_size"),
        *("rollout_buffer_class", "rollout_buffer_kwargs", "optimize_memory_usage", "use_sde_at_warmup"),
        "_init_setup_model",
    }
