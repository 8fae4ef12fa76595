"""Which of a run's settings a resume may change, and why it may not change the others."""

from typing import Any

from rltrain.config.keys import holds_arguments
from rltrain.config.settings import RunSettings

_IDENTITY = "it says which run this is"
_SHAPES = "it decides the shapes of the stored weights"
_MEANING = "the stored weights would compute something else"
_FIRST_WEIGHTS = "it only gives the first weights, which training has changed"

# These keys of the shipped algorithms only change the shapes of the weights.
SHAPE_KEYS = (
    *("gsde", "share_torso", "critic_layers", "critic_hidden", "atoms", "quantiles", "embedding_size"),
    *("policy_checkpoints", "mixing_width", "hypernetwork_hidden", "discriminator_hidden"),
)
# These also turn one algorithm into another.
VARIANT_KEYS = ("categorical", "dueling", "noisy", "num_critics", "share_weights", "critic")
# These keys of the shipped algorithms cannot change, for the given reasons. All their other keys can.
FIXED_IN_ALGORITHMS = {
    **dict.fromkeys(("initial_log_std", "noisy_sigma"), _FIRST_WEIGHTS),
    **dict.fromkeys(("squash", "critic_heads", "team_value", "value_min", "value_max", "value_rescaling"), _MEANING),
    **dict.fromkeys((*SHAPE_KEYS, *VARIANT_KEYS, "learn_alpha"), _SHAPES),
    **dict.fromkeys(("use_actions", "use_masks", "absorbing_states", "observation_key"), _SHAPES),
    **dict.fromkeys(("gail", "sil"), "it decides which networks and buffers the checkpoint holds"),
    **dict.fromkeys(("optimizer", "optimizer_kwargs"), "the stored moments belong to that optimiser"),
    "teacher_steps": "it decides the size of the stored demonstrations",
    "bonus": "it decides which networks the checkpoint holds",
    "augment": "it decides what the checkpoint holds, and what the weights have learned from",
    "anchor": "the checkpoint holds the first actor only if the run began with it",
    "reads_previous_action": _MEANING,
    "validation_share": "it decides which episodes the weights have been trained on",
}
_REPLAY_LAYOUT = ("buffer_size", "her", "prioritized", "priority_alpha")
# Self-imitation stores returns, and chooses the episodes to imitate as they end.
_SELF_IMITATION = ("gamma", "only_rewarded")
# These keys name a step, and have no effect once a run has passed it.
_THRESHOLDS = ("warmup_steps", "random_steps", "assessment_after")

_SEQUENCE_KEYS = ("network.memory.sequence_length", "network.memory.burn_in")
_EPISODE_KEYS = ("env.max_episode_steps", "env.backend", "env.reseed_every", "env.replay_actions", "env.opponents")
_SPACE_KEYS = (
    *("env.num_agents", "env.ignore_keys", "env.observation_kind", "env.action_bound"),
    *("env.max_entities", "env.max_edges"),
)


def shipped_key(key: str, settings: RunSettings) -> str | None:
    """Return the name of an algorithm's key, unless a user's own settings class adds it."""
    section, _, name = key.partition(".")
    if section != "algo":
        return None
    from rltrain.algorithms.lookup import EXTENSIONS, settings_class  # imported late, since it imports torch

    schema = settings_class(settings.algo)
    if name in schema.own_keys:
        return None
    is_switch = name in EXTENSIONS and name not in settings_class({"kind": settings.algo["kind"]}).model_fields
    shipped = [base for base in schema.__mro__ if base.__module__.startswith("rltrain.")]
    return name if is_switch or any(name in getattr(base, "model_fields", ()) for base in shipped) else None


def alters_steps(key: str) -> bool:
    """Return whether an env's step may give another observation or reward once this key has changed."""
    return f"{key}.".startswith(("env.kwargs.", "wrappers."))


def alters_episodes(key: str) -> bool:
    """Return whether the episodes in progress cannot go on once this key has changed."""
    return alters_steps(key) or key in _EPISODE_KEYS


def why_fixed(key: str, before: Any, settings: RunSettings) -> str | None:
    """Return why a run with these settings cannot go on with another `key` than `before`, or None if it can.

    A key of a user's own class is checked later, by comparing what the class builds from both values.
    """
    section, *path = key.split(".")
    if key == "precision":
        return None
    if section == "constraints":
        is_new_value = ".".join(path) in settings.constraints
        return None if is_new_value else "only a limit's value can change, since the checkpoint holds its multiplier"
    if section == "algo":
        if key in ("algo.name", "algo.kind"):
            return _IDENTITY
        if key == "algo.teacher" and not isinstance(before, str):
            return "a teacher helps at the start, so begin a new run with it and init_from"
        if key == "algo.demonstrations" and settings.algorithm().is_offline:
            return "the normalisers and the scale of rewards were fitted to that dataset"
        return FIXED_IN_ALGORITHMS.get(shipped_key(f"algo.{path[0]}" if path else key, settings) or "")
    if section == "network":
        if key in _SEQUENCE_KEYS or holds_arguments(key):
            return None
        if key == "network.freeze":
            return "the stored moments belong to the weights that learn"
        return _MEANING if key in ("network.activation", "network.actor_keys", "network.critic_keys") else _SHAPES
    if section == "callbacks":
        is_replaced = path[1:] == ["_target_"] and path[0] in settings.callbacks
        return "the checkpoint holds that callback's state, so give the new one another name" if is_replaced else None
    if section == "wrappers" and (reason := _why_wrapper_is_fixed(path, settings.wrappers)):
        return reason
    if alters_steps(key) and shipped_key("algo.policy_checkpoints", settings) and settings.algo["policy_checkpoints"]:
        return "the policy checkpoint's best score was measured in the env as it was"
    if alters_episodes(key):
        return None
    if key == "env.num_envs":
        return "the checkpoint holds the state of each env"
    return "it decides how the networks read observations and give actions" if key in _SPACE_KEYS else _IDENTITY


def _why_wrapper_is_fixed(path: list[str], stack: dict[str, Any]) -> str | None:
    if len(path) < 2 or path[0] not in stack or path[1] == "_target_":
        return "the policy was trained within this stack of wrappers, so only their arguments can change"
    if "_target_" in stack[path[0]]:
        return None
    if path[0] in ("normalize_observation", "normalize_reward"):
        return "the stored statistics were gathered with it"
    return "it decides the shape of observations" if path[0] in ("frame_stack", "grey_resize", "resize") else None


def outdates_replay(key: str, settings: RunSettings) -> bool:
    """Return whether a stored replay buffer is of no use once this key has changed."""
    imitates = shipped_key("algo.only_rewarded", settings) is not None
    name = shipped_key(key, settings)
    return alters_steps(key) or name in _REPLAY_LAYOUT or (imitates and name in _SELF_IMITATION)


def is_behind(key: str, old: RunSettings, new: RunSettings, steps: int) -> bool:
    """Return whether this key names a step, and a run at `steps` has passed both its old value and its new one."""
    if (name := shipped_key(key, old)) not in _THRESHOLDS:
        return False
    values = [algo["warmup_steps"] if algo[name] is None else algo[name] for algo in (old.algo, new.algo)]
    return max(values) <= steps
