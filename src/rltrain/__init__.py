"""rltrain's public Python interface: `train`, `load` and `Callback`, and the names in `rltrain.algorithms`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rltrain.callbacks.base import Callback

if TYPE_CHECKING:
    from rltrain.policies.policy import Policy

__all__ = ["Callback", "load", "train"]


def train(
    *overrides: str,
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    callback: Callable[[dict[str, Any]], object] | Callback | None = None,
    callbacks: Sequence[Callback] = (),
    allow_changes: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Train as the command line would, and return the run's summary, with its folder as `run_dir`.

    `env` is a name, an env, a batched simulator, or a class or function that makes one. `config` is a nested dict, as
    an experiment file would hold, and `overrides` win over it. `callbacks` are `Callback` objects. `callback` is one
    `Callback`, or a function that gets each logged row, and saves and stops the run by returning False.
    With `allow_changes`, a run that is already in `run_dir` goes on with the values given here, as in `rltrain resume`.
    `trust` lets someone else's run in `run_dir` call the code that it names.
    Wrong input raises a ValueError, and a failed run a RuntimeError.
    """
    from rltrain.system.output import hiding_secrets
    from rltrain.training import python_run
    from rltrain.trust.approvals import take_trust, trusting

    arguments, has_trust_override = take_trust(overrides)
    with hiding_secrets(), trusting(trust or has_trust_override):
        return python_run.train(arguments, env, config, python_run.caller_with(callback, callbacks), allow_changes)


def load(run: str | Path, at: str | int | None = None, *, device: str = "cpu", trust: bool = False) -> "Policy":
    """Return a run's policy, from the checkpoint that `at` names: "latest", "best" or a step. No env is needed.

    By default it is the latest, or the best if only that one is known to keep the run's `constraints`.
    It imports no code that the folder names, unless `trust` allows a user's own network or algorithm.
    """
    from rltrain.policies.policy import Policy
    from rltrain.policies.trained import load_trained
    from rltrain.system.output import hiding_secrets

    with hiding_secrets():
        return Policy(load_trained(run, at, device, trust))
