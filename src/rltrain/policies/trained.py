"""Opens a trained policy from a run folder, without its env."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rltrain.algorithms.base import Algorithm
from rltrain.checkpoint.store import Checkpoints
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import load_weights
from rltrain.progress import Progress
from rltrain.runs.folder import RunFolder
from rltrain.runs.migrations.argument_keys import restore_argument_keys
from rltrain.runtime.devices import choose_device
from rltrain.runtime.ranks import Ranks
from rltrain.spaces.serialization import spaces_from_json
from rltrain.state.attributes import Attributes
from rltrain.trust.secret_state import with_secrets


@dataclass(frozen=True)
class Trained:
    algorithm: Algorithm
    settings: RunSettings
    steps: int
    deterministic: bool = True  # whether the run's policy takes greedy actions, and does not sample
    lengths: Progress = field(default_factory=Progress)  # holds only what training found out about episode lengths


def load_trained(run: str | Path, at: str | int | None, device: str, trust: bool) -> Trained:
    """Open a checkpoint. Only `trust` lets it import a user's network or algorithm, whatever was approved before."""

    def admit(settings: RunSettings) -> None:
        user_code = [f"algorithm is {settings.algo['kind']}"] if settings.has_own_algorithm else []
        if settings.network.is_custom:
            user_code.append(f"network is {settings.network.encoder}")
        if user_code and not trust:
            raise InputError(
                f"this run's {' and its '.join(user_code)}, and opening it would import and run that code. "
                "If you trust it, add trust=true, or trust=True in Python. "
                "Export and load ask this for your own runs too."
            )

    return open_trained(run, at, device, admit)


def open_trained(run: str | Path, at: str | int | None, device: str, admit: Callable[[RunSettings], None]) -> Trained:
    """Open a checkpoint. `admit` sees its settings before anything is built from them, and may raise an error."""
    folder = RunFolder.existing(run)
    tree = Checkpoints(folder.checkpoints).read(at)
    settings = RunSettings.parse(restore_argument_keys(tree["config"], folder))
    admit(settings)
    algorithm = build_algorithm(settings, spaces_from_json(tree["spaces"]), choose_device(device), Ranks(), False)
    tree = with_secrets(tree)  # building a user's network has resolved the secrets in its arguments
    load_weights(algorithm, tree["weights"])
    attributes = tree.get("attributes")
    if attributes and (lost := Attributes(algorithm, algorithm.context.device).load_to_act(attributes)):
        raise InputError(
            f"{lost} changed in training and cannot be restored, so this policy might not act as it did. "
            "Keep such state on self, as tensors or plain values that __init__ sets. init_from takes the weights alone."
        )
    algorithm.advance(tree["steps"], settings.total_steps)  # sampled actions explore as they did at that step
    deterministic = settings.eval.is_deterministic(tree["deterministic"])
    lengths = Progress(step_cap=tree["step_cap"], has_endless_episodes=tree["has_endless_episodes"])
    return Trained(algorithm.requires_grad_(False), settings, tree["steps"], deterministic, lengths)
