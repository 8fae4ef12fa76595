"""rltrain's public Python interface: `train` and `load`. Everything else may change."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.policy import Policy

__all__ = ["load", "train"]


def train(*overrides: str, callback: Callable[[dict[str, Any]], object] | None = None) -> dict[str, Any]:
    """Train as the command line would, and return the run's summary, with its folder as `run_dir`.

    `callback` gets each row of metrics as it is logged. If it returns False, the run saves and stops.
    Wrong input raises a ValueError, and a failed run a RuntimeError.
    """
    from rltrain.config.compose import compose
    from rltrain.training.launch import launch

    return launch(compose(list(overrides)), callback).summary


def load(run: str | Path, at: str | int = "latest", *, device: str = "cpu", trust: bool = False) -> "Policy":
    """The policy of a run, `at` "latest", "best" or a step. No env is needed.

    No code that the folder names is imported, unless `trust` allows a user's own network.
    """
    from rltrain.policy import Policy, open_trained

    return Policy(open_trained(run, at, device, trust))
