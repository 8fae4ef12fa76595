"""Names rltrain's key for an argument of Stable-Baselines3, or a hyperparameter or flag of RL Zoo."""

from collections.abc import Collection, Mapping
from typing import Any

# Where a name has several keys, each algorithm takes the first that it has.
KEYS = {
    "total_timesteps": "total_steps",
    "n_timesteps": "total_steps",
    "n_envs": "env.num_envs",
    "env_kwargs": "env.kwargs",
    "eval_env_kwargs": "eval.kwargs",
    "eval_freq": "eval.every",
    "n_eval_episodes": "eval.episodes",
    "eval_episodes": "eval.episodes",
    "save_freq": "checkpoint.every",
    "log_interval": "log.every",
    "info_keywords": "log.info",
    "reward_threshold": "stop_at_return",
    "tensorboard_log": "run_dir",
    "log_folder": "run_dir",
    "trained_agent": "init_from",
    "num_threads": "threads",
    "vec_env": "env.backend",
    "vec_env_cls": "env.backend",
    "n_trials": "search.trials",
    "n_jobs": "jobs",
    "callback": "callbacks",
    "env_wrapper": "wrappers",
    "wrapper_class": "wrappers",
    "normalize": "wrappers.normalize_observation",
    "norm_obs": "wrappers.normalize_observation",
    "norm_reward": "wrappers.normalize_reward",
    "clip_obs": "wrappers.normalize_observation.clip",
    "frame_stack": "wrappers.frame_stack.frames",
    "n_stack": "wrappers.frame_stack.frames",
    "policy": "network",
    "net_arch": "network.hidden",
    "pi": "network.actor_hidden",
    "vf": "network.critic_hidden",
    "qf": "network.critic_hidden",
    "activation_fn": "network.activation",
    "features_extractor_class": "network.encoder",
    "features_extractor_kwargs": "network.kwargs",
    "lstm_hidden_size": "network.memory.size",
    "share_features_extractor": "algo.share_torso",
    "learning_rate": "algo.lr",
    "optimizer_class": "algo.optimizer",
    "use_rms_prop": "algo.optimizer",
    "rms_prop_eps": "algo.optimizer_eps",
    "n_steps": "algo.n_step algo.horizon",
    "n_epochs": "algo.epochs",
    "ent_coef": "algo.alpha algo.entropy_coef",
    "vf_coef": "algo.value_coef",
    "clip_range_vf": "algo.value_clip_range",
    "use_sde": "algo.gsde",
    "sde_sample_freq": "algo.gsde_every",
    "log_std_init": "algo.initial_log_std",
    "squash_output": "algo.squash",
    "learning_starts": "algo.warmup_steps",
    "train_freq": "algo.horizon",
    "gradient_steps": "algo.updates_per_step",
    "target_update_interval": "algo.target_every",
    "exploration_initial_eps": "algo.epsilon",
    "exploration_final_eps": "algo.epsilon_final",
    "exploration_fraction": "algo.epsilon_span",
    "policy_delay": "algo.actor_delay",
    "target_policy_noise": "algo.target_noise",
    "action_noise": "algo.noise",
    "noise_type": "algo.noise",
    "noise_std": "algo.noise_sigma",
    "n_critics": "algo.num_critics",
    "n_quantiles": "algo.quantiles",
    "top_quantiles_to_drop_per_net": "algo.dropped_quantiles",
    "replay_buffer_class": "algo.her",
    "n_sampled_goal": "algo.her_goals",
}
# These have the same name here, in the section `algo`.
KEYS |= {
    name: f"algo.{name}"
    for name in (
        *("gamma", "batch_size", "gae_lambda", "clip_range", "normalize_advantage", "max_grad_norm", "target_kl"),
        *("buffer_size", "tau", "target_entropy", "target_noise_clip", "weight_decay"),
    )
}
# What else a user must know, where the value does not carry over as it is.
_REMARKS = {
    "gradient_steps": "gradient_steps divided by train_freq and by the number of envs",
    "eval_freq": "in steps summed over all envs",
    "save_freq": "in steps summed over all envs",
    "log_interval": "in env steps",
    "net_arch": "or network.actor_hidden and network.critic_hidden for pi and vf",
    "normalize": "with wrappers.normalize_reward; wrappers=mujoco has both",
    "policy": "which by default follows the observation space",
    "replay_buffer_class": "for HerReplayBuffer",
}
_CONTAINERS = {
    "policy_kwargs": "network.hidden, network.activation and the other keys of network",
    "replay_buffer_kwargs": "algo.her_goals and the other keys of algo",
    "hyperparams": "keys such as algo.lr",
}


def sb3_hint(name: str, value: Any = None, algorithm_keys: Collection[str] | None = None) -> str | None:
    """Return a sentence that names our key, or None if `name` is not theirs.

    `value` may hold further names, as that of policy_kwargs does. `algorithm_keys` are those of the run's algorithm.
    """
    if isinstance(value, Mapping) and name in (*_CONTAINERS, "net_arch", "optimizer_kwargs"):
        inner = (sb3_hint(str(key), each, algorithm_keys) for key, each in value.items())
        if hint := next(filter(None, inner), None):
            return hint
    theirs = f"{name} of Stable-Baselines3 and RL Zoo"
    if name in _CONTAINERS:
        return f"For {theirs}, use {_CONTAINERS[name]}."
    if name not in KEYS:
        return None
    keys = KEYS[name].split()
    if algorithm_keys is not None and keys[0].startswith("algo."):
        keys = [key for key in keys if key.removeprefix("algo.") in algorithm_keys][:1]
        if not keys:
            return f"This algorithm has no {' or '.join(KEYS[name].split())}, which stands for {theirs}."
    remark = "the second is for on-policy algorithms" if len(keys) > 1 else _REMARKS.get(name)
    return f"For {theirs}, use {' or '.join(keys)}{f' ({remark})' if remark else ''}."
