"""A resume either refuses another value of an algorithm's key, with the reason, or trains with it."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from changed_code import Pick, Slide, Wage
from harness import slow, summary, train
from recipes import ALGORITHMS, SMALL, demonstrate, first_fit, keys, write_dataset

from rltrain.config.keys import flatten
from rltrain.config.overrides import parse_values
from rltrain.config.request import Request
from rltrain.config.stored import read_settings
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.training.launch import launch

SHAPES = "shapes of the stored weights"
MEANING = "would compute something else"
# For each key: another value, and a part of the reason.
REFUSED = {
    "name": ("other", "which run this is"),
    "kind": ("own_code:Forgets", "which run this is"),
    "optimizer": ("radam", "stored moments"),
    "initial_log_std": (-1, "first weights"),
    "noisy_sigma": (0.1, "first weights"),
    "validation_share": (0.5, "have been trained on"),
    "reads_previous_action": (True, "compute something else"),
    "critic": ("state", SHAPES),
    "observation_key": ("view", SHAPES),
    **dict.fromkeys(("critic_heads", "value_min", "value_max"), (1, MEANING)),
    **dict.fromkeys(("squash", "team_value", "value_rescaling"), ("flip", MEANING)),
    **dict.fromkeys(("critic_layers", "atoms", "quantiles", "num_critics", "embedding_size"), (3, SHAPES)),
    "mixing_width": (3, SHAPES),
    **dict.fromkeys(("critic_hidden", "hypernetwork_hidden", "discriminator_hidden"), ("[3]", SHAPES)),
    **dict.fromkeys(("gsde", "share_torso", "share_weights", "dueling", "noisy", "categorical"), ("flip", SHAPES)),
    **dict.fromkeys(("learn_alpha", "policy_checkpoints", "use_actions", "use_masks"), ("flip", SHAPES)),
    "absorbing_states": ("flip", SHAPES),
}
NEED_AN_EMPTY_BUFFER = ("buffer_size", "her", "prioritized", "priority_alpha", "only_rewarded")
CONTINUOUS = "env=changed_code:Slide"
GOALS = "goals"  # which stands for a goal env that the algorithm fits
PRIORITIES = "algo.prioritized=true algo.priority_beta=0.4 algo.priority_beta_schedule=linear"
JUDGED = "algo.policy_checkpoints=true algo.assessment_after=56 algo.assessment_episodes=2 env=changed_code:Tires"
# For each key: another value, and the settings under which it matters.
USED = {
    **dict.fromkeys(("lr", "critic_lr", "actor_lr", "discriminator_lr", "optimizer_eps"), (0.02, "")),
    **dict.fromkeys(("gamma", "gae_lambda", "q_lambda", "tau", "expectile", "task_reward_share"), (0.3, "")),
    **dict.fromkeys(("value_coef", "entropy_coef", "imitation_entropy_coef", "imitation_value_coef"), (0.3, "")),
    **dict.fromkeys(("shared_experience_coef", "gradient_penalty_coef", "alpha", "target_entropy"), (0.3, "")),
    **dict.fromkeys(("beta", "max_weight", "return_range", "reward_shift", "batch_norm_momentum"), (0.3, "")),
    **dict.fromkeys(("noise_sigma", "target_noise"), (0.9, "")),
    **dict.fromkeys(("max_grad_norm", "critic_max_grad_norm", "clip_range", "value_clip_range"), (1e-6, "")),
    **dict.fromkeys(("epochs", "n_step", "actor_delay", "batch_size", "horizon"), (3, "")),
    **dict.fromkeys(("imitation_updates", "imitation_batch_size", "discriminator_updates"), (3, "")),
    **dict.fromkeys(("discriminator_batch_size", "dropped_quantiles", "longest_hold"), (3, "")),
    **dict.fromkeys(("normalize_advantage", "recompute_advantage", "prioritized", "only_rewarded"), ("flip", "")),
    **dict.fromkeys(("warmup_steps", "random_steps", "batch_norm_warmup"), (64, "")),
    "weight_decay": (0.5, ""),
    "lr_warmup_steps": (90, ""),
    "lr_schedule": ("exponential", ""),
    **{f"{name}_schedule": ("linear", "") for name in ("actor_lr", "discriminator_lr")},
    **{f"{name}_final": (0.02, f"algo.{name}_schedule=linear") for name in ("lr", "actor_lr", "discriminator_lr")},
    "entropy_coef_schedule": ("cosine", "algo.entropy_coef=0.1"),
    "entropy_coef_final": (0.5, "algo.entropy_coef_schedule=linear"),
    "clip_range_schedule": ("cosine", "algo.clip_range=1e-3"),
    "clip_range_final": (1, "algo.clip_range=1e-6 algo.clip_range_schedule=linear"),
    "proximal_coef": (5, "algo.epochs=4"),
    "proximal_coef_schedule": ("cosine", "algo.epochs=4 algo.proximal_coef=5"),
    "proximal_coef_final": (9, "algo.epochs=4 algo.proximal_coef_schedule=linear"),
    "advantage_clip": (1e-9, ""),
    "target_kl": (1e-12, "algo.epochs=4"),
    "target_every": (40, ""),
    "least_return_spread": (1, "env=changed_code:Wage"),
    "adaptive_kl": (1e-12, "algo.lr_schedule=adaptive"),
    "adam_betas": ("[0.3,0.5]", ""),
    "rmsprop_alpha": (0.3, "algo.optimizer=rmsprop"),
    "gsde_every": (1, f"{CONTINUOUS} algo.gsde=true"),
    "bounds_coef": (9, f"{CONTINUOUS} algo.lr=0.3 env.kwargs.edge=true"),
    "updates_per_step": (0.5, ""),
    "buffer_size": (20, ""),
    "her": ("flip", GOALS),
    "her_goals": (1, f"{GOALS} algo.her=true"),
    "priority_alpha": (1, PRIORITIES),
    "priority_beta": (0, PRIORITIES),
    "priority_beta_schedule": ("constant", PRIORITIES),
    "priority_beta_final": (0, PRIORITIES),
    "epsilon": (0, "algo.epsilon=1 algo.epsilon_schedule=constant"),
    "epsilon_schedule": ("constant", "algo.epsilon=1"),
    "epsilon_span": (9, "algo.epsilon=1"),
    "epsilon_final": (1, ""),
    "double": ("flip", "algo.lr=0.1 algo.target_every=1000 algo.updates_per_step=1"),
    "loss": ("flip", ""),
    "noise": ("ou", ""),
    "noise_theta": (0.9, "algo.noise=ou"),
    "noise_dt": (0.1, "algo.noise=ou"),
    "target_noise_clip": (0, "algo.target_noise=0.2"),
    "assessment_episodes": (50, JUDGED),
    "assessment_after": (90, f"{JUDGED} algo.assessment_episodes=50"),
    "record_discount": (1, f"{JUDGED} env.kwargs.fatigue=1e-4"),
    "demonstrations": ("other", ""),
    "teacher": ("teacher_envs:answers_the_cue", ""),
}
# Their settings refuse the other value at any time, or say that the key has no effect.
NOT_APPLICABLE = {
    ("bc", "gamma"),
    ("crossq", "tau"),
    ("distill", "normalize_advantage"),
    ("qrdqn", "loss"),
    ("seac", "normalize_advantage"),
    ("td3bc", "horizon"),  # it reaches the weights only through a schedule, and preset=plain has none
    *((name, key) for name in ("vdn", "qmix") for key in ("her", "her_goals")),
}


def cases():
    """Each key of each class. The quick cases take each key once, in a run with no callback."""
    seen = set()
    for name in sorted(
        {algo.kind for algo in ALGORITHMS.values()}, key=lambda name: (name not in ("ppo", "dqn"), name)
    ):
        for key in type(ALGORITHMS[name]).model_fields:
            if (name, key) in NOT_APPLICABLE or key == "optimizer_kwargs":  # tests/optim tries that with a class
                continue
            if key not in seen:
                yield name, key, False
            yield slow(name, key, True)
            seen.add(key)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """The folders of the runs that have been made, by their commands."""
    return {}, tmp_path_factory


@pytest.fixture(autouse=True)
def one_user(empty_folder, tmp_path_factory, monkeypatch):
    """The tests share their runs, so they share the record of what has been typed too."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state_of_kept_runs"))


def paused(line, kept):
    """Return a run at half of its budget, and the weights that it ends with if nothing changes."""
    runs, folders = kept
    if line not in runs:
        folder = folders.mktemp("run")
        train(f"{line} stop_at_step=48 run_dir={folder}")
        runs[line] = folder, resumed(folder, "")
    return runs[line]


def resumed(folder, change):
    shutil.rmtree("r", ignore_errors=True)
    shutil.copytree(folder, "r")
    changes = flatten(parse_values(["run_dir=r", *change.split()]))
    launch(Request(read_settings(RunFolder("r")).overridden(changes), frozenset(changes), allows_changes=True))
    return summary("r")["weights_sha256"]


def command(name, context):
    env = first_fit(name, "env=changed_code:Pick", CONTINUOUS, "env=simple_spread env.kwargs.max_cycles=4")
    context = context.replace(GOALS, first_fit(name, "env=changed_code:Switch", "env=stored_envs:Goals", ""))
    if "simple_spread" in env:
        context = context.replace(CONTINUOUS, f"{env} env.kwargs.continuous_actions=true")
    given = [each for each in context.split() if "prioritized" not in each or hasattr(ALGORITHMS[name], "prioritized")]
    env = "" if "env=" in context else env
    small = keys(name, SMALL | {"optimizer": "adam", "policy_checkpoints": "false", "noisy": "false"})
    return f"{small} {env} network.hidden=[8] total_steps=96 eval.episodes=0 {' '.join(given)}"


def record_datasets(name, line):
    env = Slide() if CONTINUOUS in line else Wage() if "Wage" in line else Pick()
    discrete = isinstance(env.action_space, gym.spaces.Discrete)
    demonstrate(name, env, lambda seed, _: int(seed > 8) if discrete else np.float32([seed / 10]), 10)


def other_value(value, key, folder):
    now = read_settings(RunFolder(folder)).algo[key]
    flipped = {"huber": "squared", "squared": "huber"}.get(str(now), str(not now).lower())
    return flipped if value == "flip" else value


@pytest.mark.parametrize(("name", "key", "tries_callback"), list(cases()))
def test_a_key_changed_on_resume_is_either_used_or_refused_with_a_reason(name, key, tries_callback, kept):
    algo = ALGORITHMS[name]
    value, detail = REFUSED.get(key) or USED[key]
    is_refused = key in REFUSED or (key == "demonstrations" and algo.is_offline)
    context = "" if is_refused else detail
    line = command(name, context)
    record_datasets(name, line)
    folder, unchanged = paused(line, kept)
    change = f"algo.{key}={other_value(value, key, folder)}"
    if is_refused:
        with pytest.raises(InputError, match=f"algo.{key} is .* cannot change .*{detail or 'fitted to that dataset'}"):
            resumed(folder, change)
        return
    if key == "demonstrations":
        write_dataset("other", Pick(), [([np.zeros(2, np.float32)] * 3, [1, 1], [0.0, 0.0])])
    if key in NEED_AN_EMPTY_BUFFER or (name, key) == ("sil", "gamma"):
        with pytest.raises(InputError, match="replay buffer would not fit"):
            resumed(folder, change)
        change += " checkpoint.replay=false"
        unchanged = resumed(without_replay(folder), "checkpoint.replay=false")
    weights = resumed(folder, change)
    assert weights != unchanged
    assert [(each["step"], each["key"]) for each in summary("r")["changes"]] == [(48, f"algo.{key}")]
    if not tries_callback:
        return
    # With a callback, all the algorithm's attributes are saved too, and must not bring the old value back.
    with_callback, _ = paused(f"{line} callbacks.idle._target_=rltrain:Callback", kept)
    assert resumed(with_callback, change) == weights
    assert not any("as it was saved" in each["reason"] for each in summary("r")["inexact_resumes"])


def without_replay(folder):
    shutil.copytree(folder, "emptied", ignore=shutil.ignore_patterns("replay"))
    return "emptied"
