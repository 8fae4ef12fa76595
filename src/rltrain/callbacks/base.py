"""The public base class of callbacks, and the callback that wraps a plain function."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.callbacks.run import Run
    from rltrain.data.rollout import Rollout


class Callback:
    """Override any of the hooks. A callback's attributes are saved with the run."""

    # Set this to False if the callback never uses `run.envs`. Then `env.backend=auto` may choose a native backend,
    # which is faster but has no Python envs to call.
    calls_envs = True

    def on_start(self, run: "Run") -> None:
        """Runs at every launch, before the envs are reset and before a checkpoint is loaded over whatever it sets."""

    def on_rollout(self, run: "Run", rollout: "Rollout") -> None:
        """Runs after each rollout has been collected and learned from."""

    def on_evaluation(self, run: "Run", row: dict[str, Any]) -> None:
        """Runs after each evaluation, before `on_log` gets the same row."""

    def on_log(self, run: "Run", row: dict[str, Any]) -> None:
        """Runs before each row of metrics is written."""

    def on_checkpoint(self, run: "Run", path: Path) -> None:
        """Runs after each checkpoint is on disk."""

    def on_end(self, run: "Run") -> None:
        """Runs once the run has finished or stopped, and has been saved. It does not run if the run fails."""

    def state_dict(self) -> dict[str, Any] | None:
        """Override this and `load_state_dict` to save something other than the callback's attributes."""
        return None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""


class RowFunction(Callback):
    """Passes each logged row to the function in `train(callback=...)`, and stops the run if that returns False."""

    def __init__(self, function: Callable[[dict[str, Any]], object]) -> None:
        self.function = function

    def on_log(self, run: "Run", row: dict[str, Any]) -> None:
        answer = self.function(dict(row)) if run.rank == 0 else None
        if answer is not None and not answer:
            run.stop()
