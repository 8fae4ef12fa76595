"""Hydra accepts a sweeper only from this package, which every Hydra application imports: so the work is elsewhere."""

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class RltrainSweeper(Sweeper):
    """Runs a grid or a search whose jobs survive being run again. It takes the options of Hydra's basic sweeper."""

    def __init__(self, max_batch_size: int | None, params: dict[str, str] | None = None) -> None:
        self.max_batch_size = max_batch_size
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.parts = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> int:
        from rltrain.sweeps.multirun import run_sweep

        return run_sweep(
            *self.parts, [f"{key}={value}" for key, value in self.params.items()] + arguments, self.max_batch_size
        )
