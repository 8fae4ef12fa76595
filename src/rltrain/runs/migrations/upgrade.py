"""Upgrades what an earlier release stored to the current format. Everything that reads a run comes through here.

A file is upgraded in memory and never rewritten, so a kill loses nothing, and reading a folder does not change it.
"""

import copy
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rltrain.errors import InputError
from rltrain.runs.migrations import format_2

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class AddedKey(NamedTuple):
    key: str
    value: Any  # the value that keeps the behaviour from before the key existed
    beside: tuple[str, ...] = ()  # if given, only a section that has these other keys gains it


# An algorithm is known by its keys, since a user's subclass has a kind of its own, and is not imported here.
_ON_POLICY = ("gae_lambda", "share_torso", "critic_heads")
_PPO = ("clip_range", "target_kl", "recompute_advantage")
_OFF_POLICY = ("updates_per_step", "n_step", "priority_alpha")
_GAIL = ("task_reward_share", "use_actions")
_DQN = ("dueling", "noisy_sigma", "categorical")
_SAC = ("learn_alpha", "target_entropy")
_TD3 = ("noise_theta", "target_noise_clip")

# A new config key needs its default in conf/, and one line here.
ADDED_KEYS = [
    AddedKey("algo.adam_betas", [0.9, 0.999]),
    AddedKey("algo.rmsprop_alpha", 0.99),
    AddedKey("algo.lr_warmup_steps", 0),
    AddedKey("algo.optimizer_kwargs", {}),
    AddedKey("algo.weight_decay", None),
    *(AddedKey("algo.critic_max_grad_norm", None, keys) for keys in (_ON_POLICY, _SAC, _TD3)),
    AddedKey("algo.proximal_coef", 0.0, _PPO),
    AddedKey("algo.proximal_coef_schedule", "constant", _PPO),
    AddedKey("algo.proximal_coef_final", None, _PPO),
    AddedKey("algo.random_steps", None, _OFF_POLICY),
    AddedKey("algo.noise_dt", 1.0, _TD3),
    AddedKey("algo.discriminator_lr_schedule", None, _GAIL),
    AddedKey("algo.discriminator_lr_final", None, _GAIL),
    AddedKey("algo.use_masks", False, _GAIL),
    AddedKey("algo.absorbing_states", False, _GAIL),
    AddedKey("algo.her", False, _OFF_POLICY),
    AddedKey("algo.her_goals", 4, _OFF_POLICY),
    AddedKey("algo.value_rescaling", False, _DQN),
    AddedKey("algo.bounds_coef", 0.0, beside=("target_noise_clip", "noise_sigma", "actor_delay")),
    AddedKey("algo.reads_previous_action", False, beside=("validation_share", "demonstrations")),
    AddedKey("algo.least_return_spread", 0.0, beside=("return_range", "expectile")),
    AddedKey("network.memory.burn_in", 8),  # only recurrent replay reads it, which came with this key
    AddedKey("network.image_features", 0),
    AddedKey("wrappers.grey_resize.key", None, beside=("size",)),
    AddedKey("stop_at", None),
    AddedKey("constraints", {}),
    AddedKey("cuda_graphs", False),
    AddedKey("precision", "float32"),
    AddedKey("eval.metric", "return"),
    AddedKey("eval.goal", "max"),
    AddedKey("eval.kwargs", {}),
    AddedKey("eval.seed", 0),
    AddedKey("eval.options", None),
    AddedKey("eval.baselines", []),
    AddedKey("eval.opponents", []),
    AddedKey("env.opponents", []),
    AddedKey("log.info", None),
    AddedKey("log.trackers", []),
    AddedKey("callbacks", {}),
    AddedKey("network.actor_keys", "all"),
    AddedKey("network.critic_keys", "all"),
    AddedKey("network.actor_hidden", None),
    AddedKey("network.critic_hidden", None),
    AddedKey("network.freeze", []),
    AddedKey("network.picks", "none"),
    AddedKey("network.entity_width", 32),
    AddedKey("network.attention_layers", 1),
    AddedKey("network.attention_heads", 2),
    AddedKey("env.max_entities", None),
    AddedKey("env.max_edges", None),
    AddedKey("env.action_bound", None),
    AddedKey("env.ignore_keys", []),
    AddedKey("env.observation_kind", "auto"),  # a checkpoint holds the kinds that its run began with
]


class Resuming(NamedTuple):
    """What a step needs to convert the parts of a checkpoint that only training reads."""

    trained_parameters: Collection[str]  # their names, since a checkpoint cannot tell them from buffers
    chunks: Any  # the run's replay chunks, to which converted chunks are added


@dataclass(frozen=True)
class Stored:
    """What has been read of a run. A step changes it in place."""

    config: dict[str, Any]
    checkpoint: dict[str, Any] | None = None
    resuming: Resuming | None = None


def to_format_2(stored: Stored) -> None:
    """Name the optimiser's moments, split observations into their parts, and give replay an agent axis."""
    if stored.checkpoint:
        from rltrain.runs.migrations import format_1  # it imports torch, which a report does not need

        format_1.convert_policy(stored.checkpoint)
        if stored.resuming:
            format_1.convert_training_state(stored.checkpoint, *stored.resuming)


def to_format_3(stored: Stored) -> None:
    """Make a normaliser's variance floor part of its state, and add the new fields of a checkpoint."""
    format_2.escape_variables(stored.config)
    format_2.drop_oversampling(stored.config, stored.checkpoint)
    format_2.convert_normalizers(stored.config, stored.checkpoint)
    if stored.checkpoint:
        format_2.convert_policy(stored.checkpoint)
        if stored.resuming:
            format_2.convert_training_state(stored.checkpoint)
            format_2.convert_idle_steps(stored.checkpoint, stored.resuming.chunks)
        format_2.add_absent_entries(stored.checkpoint)


STEPS: dict[int, Callable[[Stored], None]] = {2: to_format_2, 3: to_format_3}
FORMAT_VERSION = max(STEPS)


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this rltrain reads up to {FORMAT_VERSION}. Upgrade rltrain."
        )


def upgrade(stored: Stored, version: int) -> None:
    for target, step in STEPS.items():
        if version < target:
            step(stored)
    _add_missing_keys(stored.config)


def parse_config(text: str | bytes, path: Path) -> dict[str, Any]:
    """Return the values in the text of a run's config.yaml, in the current format."""
    try:
        config = yaml.load(text, _YAML_LOADER)
        version = int(config.pop("format_version"))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is missing, damaged or not a run's. Restore it, or choose another run_dir."
        ) from error
    check_version(version, path)
    upgrade(Stored(config), version)
    return config


def upgrade_experiment(config: dict[str, Any], version: int, path: Path) -> dict[str, Any]:
    """Upgrade a run's config that was read as an experiment file, where 1e3 is a number."""
    # Format 1 left the text 1e3 unquoted. In a copy of the file, it is more likely a number that the user wrote.
    if version == 1 and path.name == "config.yaml" and path.with_name("summary.json").exists():
        return parse_config(path.read_bytes(), path)
    upgrade(Stored(config), version)
    return config


def upgrade_encoding(text: str, tensor_names: Collection[str], version: int) -> str:
    """Escape a user's keys that begin with `$` in a checkpoint's JSON, which format 1 did not tell from its tags."""

    def escape(mapping: dict[str, Any]) -> dict[str, Any]:
        name = mapping.get("$tensor", mapping.get("$array"))
        is_tag = isinstance(name, str) and name in tensor_names
        return {"$items": list(mapping.items())} if not is_tag and any(key[:1] == "$" for key in mapping) else mapping

    return json.dumps(json.loads(text, object_hook=escape)) if version == 1 else text


def upgrade_header(text: str, version: int) -> dict[str, Any]:
    """Parse a checkpoint's JSON, and upgrade the entries that are read without its tensors."""
    header = json.loads(upgrade_encoding(text, (), version))
    if "config" in header:
        upgrade(Stored(header["config"]), version)
    return {"score": header.get("eval_return"), "cap_raises": 0} | header


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Add the metric and the score, since the return was the only score in format 1."""
    return {"metric": "return", "score": summary["eval_return"]} | summary if "eval_return" in summary else summary


def _add_missing_keys(config: dict[str, Any]) -> None:
    """Give a stored config the keys that were added after it was written, with the values that it ran with."""
    for key, value, beside in ADDED_KEYS:
        *sections, name = key.split(".")
        holder: Any = config
        for section in sections:
            holder = holder.get(section) if isinstance(holder, dict) else None
        if isinstance(holder, dict) and holder.keys() >= set(beside):
            holder.setdefault(name, copy.copy(value))


def without_foreign_keys(algo: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Remove the added keys from a user's algorithm that has a shipped one's keys, but is no subclass of it."""
    added = [(key.removeprefix("algo."), value) for key, value, beside in ADDED_KEYS if beside]
    return {name: value for name, value in algo.items() if name in known or (name, value) not in added}
