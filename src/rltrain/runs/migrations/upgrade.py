"""Brings what an earlier release stored up to today's format. Everything that reads a run comes through here.

It happens as a file is read. No stored file is rewritten for it, so a kill at any moment loses nothing, and a folder
that is only read stays as it was.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rltrain.errors import InputError
from rltrain.runs.migrations import format_2
from rltrain.runs.migrations.absent_entries import add_absent_entries


class AddedKey(NamedTuple):
    key: str
    value: Any  # the one that keeps the behaviour from before there was a key
    beside: tuple[str, ...] = ()  # for a key that only some algorithms have: other keys, which only those have


# An algorithm is known by its keys, since a user's subclass has a kind of its own, and is not imported here.
_ON_POLICY = ("gae_lambda", "share_torso", "critic_heads")
_OFF_POLICY = ("updates_per_step", "n_step", "priority_alpha")
_GAIL = ("task_reward_share", "use_actions")
_DQN = ("dueling", "noisy_sigma", "categorical")
_SAC = ("learn_alpha", "target_entropy")
_TD3 = ("noise_theta", "target_noise_clip")

# A new config key needs its default in conf/, and one line here.
ADDED_KEYS = [
    AddedKey("algo.adam_betas", [0.9, 0.999]),
    AddedKey("algo.rmsprop_alpha", 0.99),
    *(AddedKey("algo.critic_max_grad_norm", None, keys) for keys in (_ON_POLICY, _SAC, _TD3)),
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
    AddedKey("algo.least_return_spread", 0.0, beside=("return_range", "expectile")),
    AddedKey("network.memory.burn_in", 8),  # which only replay reads, and that had no memory
    AddedKey("stop_at", None),
    AddedKey("cuda_graphs", False),
    AddedKey("eval.metric", "return"),
    AddedKey("eval.goal", "max"),
    AddedKey("eval.kwargs", {}),
    AddedKey("log.info", None),
    AddedKey("log.trackers", []),
    AddedKey("callbacks", {}),
    AddedKey("network.actor_keys", "all"),
    AddedKey("network.critic_keys", "all"),
    AddedKey("env.action_bound", None),
    AddedKey("env.ignore_keys", []),
    AddedKey("env.observation_kind", "auto"),  # a checkpoint holds the kinds that its run began with
]


class Resuming(NamedTuple):
    """What a step needs to convert the parts of a checkpoint that only training reads."""

    trained_parameters: Collection[str]  # by name. A checkpoint cannot tell them from a user's buffers
    chunks: Any  # the run's replay chunks, beside which converted ones are put


@dataclass(frozen=True)
class Stored:
    """What has been read of a run. A step changes it in place."""

    config: dict[str, Any]
    checkpoint: dict[str, Any] | None = None
    resuming: Resuming | None = None


def to_format_2(stored: Stored) -> None:
    """Optimiser moments go by name, observations keep their parts, and replay has an agent axis."""
    if stored.checkpoint:
        from rltrain.runs.migrations import format_1  # it brings torch, which a report does without

        format_1.convert_policy(stored.checkpoint)
        if stored.resuming:
            format_1.convert_training_state(stored.checkpoint, *stored.resuming)


def to_format_3(stored: Stored) -> None:
    """A normaliser's variance floor is part of its state, and a checkpoint has further fields."""
    format_2.escape_variables(stored.config)
    if isinstance(algo := stored.config.get("algo"), dict):
        algo.pop("imitation_oversample", None)  # SIL never draws more samples than it has stored
    format_2.convert_normalizers(stored.config, stored.checkpoint)
    if stored.checkpoint:
        format_2.convert_policy(stored.checkpoint)
        if stored.resuming:
            format_2.convert_training_state(stored.checkpoint)
            format_2.convert_idle_steps(stored.checkpoint, stored.resuming.chunks)
        add_absent_entries(stored.checkpoint)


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
    add_missing_keys(stored.config)


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """In format 1, the return was the only score."""
    return {"metric": "return", "score": summary["eval_return"]} | summary if "eval_return" in summary else summary


def add_missing_keys(config: dict[str, Any]) -> None:
    """Give a stored config the keys that were added after it was written, with the values that it ran with."""
    for key, value, beside in ADDED_KEYS:
        *sections, name = key.split(".")
        holder: Any = config
        for section in sections:
            holder = holder.get(section) if isinstance(holder, dict) else None
        if isinstance(holder, dict) and holder.keys() >= set(beside):
            holder.setdefault(name, copy.copy(value))


def without_foreign_keys(algo: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Take back what `add_missing_keys` gave a user's class that has a shipped one's keys, but is no subclass of it."""
    added = [(each.key.removeprefix("algo."), each.value) for each in ADDED_KEYS if each.beside]
    return {name: value for name, value in algo.items() if name in known or (name, value) not in added}
