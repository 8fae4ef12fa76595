"""Sums a simulator's episodes on its device, so that the host waits for the device only when it reads them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rltrain.envs.batched.values import info_column, to_tensor
from rltrain.envs.episode_info import SUCCESS_KEYS, SUCCESS_MEASURES, Reduction, Reductions
from rltrain.envs.episode_table import EpisodeTable
from rltrain.envs.vector import Episode
from rltrain.errors import InputError

# In a simulator without `reset`, a capped episode that goes on for this many more steps is assumed to be endless.
LONGEST_TAIL = 10_000


class EpisodeTally:
    """An episode that reaches `step_cap` is counted at that step, and its remaining steps are not counted.

    A single env cannot be forced to end, so a simulator that `can_reset` is reset as a whole when `needs_reset` says
    so. Until then, episodes in progress finish and no new ones count, since cutting any off would favour short
    episodes.
    """

    def __init__(
        self, num_envs: int, reductions: Reductions, step_cap: int | None, device: torch.device, can_reset: bool
    ) -> None:
        self.reductions = reductions
        self.step_cap = step_cap
        self.can_reset = can_reset
        precision = torch.float64 if device.type == "cpu" else torch.float32
        # The rows are the return, the length, and then a total and a count for each key: [2 + 2 × keys, envs].
        self.running = torch.zeros(2 + 2 * len(reductions), num_envs, dtype=precision, device=device)
        self.is_whole = torch.ones(num_envs, dtype=torch.bool, device=device)
        self.no_success = torch.full((num_envs,), torch.nan, dtype=torch.float32, device=device)
        self.steps: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        self.begin(were_reset=True)

    def begin(self, were_reset: bool) -> None:
        """Start counting again. Episodes that continue from before are not counted, but finished ones are kept."""
        self.is_whole = (self.is_whole & (self.running[1] == 0)) | were_reset
        self.stays_whole = were_reset and self.step_cap is None  # every episode counts, so no step needs to ask
        self.running = torch.zeros_like(self.running)
        self.best_success = self.no_success
        self.steps_since_begin = 0

    def add(self, reward: Tensor, done: Tensor, is_real: Tensor | None, info: Mapping[str, Any]) -> None:
        """Add one step. Each tensor is [envs], and `is_real` is false for an env whose step was only a reset."""
        running = self.running
        running[0].add_(reward)
        running[1].add_(1 if is_real is None else is_real)
        for number, (key, reduction) in enumerate(self.reductions.items(), start=1):
            if (values := info_column(info, key, done)) is not None:
                total, count = running[2 * number : 2 * number + 2]
                is_present = ~values.isnan() if is_real is None else ~values.isnan() & is_real
                total.copy_(torch.where(is_present, _combine(reduction, total, count, values), total))
                count.add_(is_present)
        success = self._success(info, done, is_real)
        best = self.best_success if success is self.no_success else torch.fmax(self.best_success, success)
        self.steps_since_begin += 1
        ended, is_next_whole = (done, self.is_whole) if self.stays_whole else self._endings(done)
        self.steps.append((ended if self.stays_whole else ended & self.is_whole, running, success, best))
        self.running = running.masked_fill(ended, 0)
        self.best_success = best if best is self.no_success else best.masked_fill(ended, torch.nan)
        self.is_whole = is_next_whole

    def _endings(self, done: Tensor) -> tuple[Tensor, Tensor]:
        """Return the envs whose tally ends at this step, and those whose next step is in an episode that counts."""
        if self.step_cap is None:
            return done, self.is_whole | done
        length = self.running[1]
        is_capped = self.is_whole & ~done & (length >= self.step_cap)
        continues = self.is_whole & ~is_capped
        if self.can_reset:
            return done | is_capped, continues & (~done | continues.all())
        begins = done | (~self.is_whole & (length >= LONGEST_TAIL))
        return begins | is_capped, continues | begins

    def needs_reset(self) -> bool:
        """Return whether no env is in an episode that counts. It reads the device only once the cap can be reached."""
        may_be_capped = self.step_cap is not None and self.steps_since_begin >= self.step_cap
        return may_be_capped and self.can_reset and not self.is_whole.any()

    def is_first_env_at_start(self) -> bool:
        return bool(self.is_whole[0] and self.running[1, 0] == 0)

    def has_first_env_ended(self) -> bool:
        """Return whether the latest step ended an episode of the first env, or reached the cap."""
        return bool(self.running[1, 0] == 0)

    def _success(self, info: Mapping[str, Any], done: Tensor, is_real: Tensor | None) -> Tensor:
        for key in SUCCESS_KEYS:
            with suppress(InputError):  # the user did not ask for this key, so a non-number is no error
                if (values := info_column(info, key, done)) is not None:
                    return values if is_real is None else values.masked_fill(~is_real, torch.nan)
        return self.no_success

    def take(self) -> Sequence[Episode]:
        """Return the episodes that have ended since the last call, in order."""
        if not self.steps:
            return []
        ended, running, last, best = (torch.stack(column) for column in zip(*self.steps))
        self.steps = []
        steps, envs = ended.nonzero(as_tuple=True)
        if not len(envs):
            return []
        rows = torch.column_stack([envs, last[steps, envs], best[steps, envs], running[steps, :, envs]])
        env, success, success_once, score, length, *sums = rows.numpy(force=True).T.astype(np.float64, order="C")
        measures = {
            f"info/{key}": np.where(count > 0, total / count.clip(min=1) if reduction == "mean" else total, np.nan)
            for total, count, (key, reduction) in zip(sums[::2], sums[1::2], self.reductions.items())
        }
        measures |= zip(SUCCESS_MEASURES, (success, success_once))
        given = {name: column for name, column in measures.items() if not np.isnan(column).all()}
        return EpisodeTable(env.astype(np.int64), score[:, None], score, length.astype(np.int64), given)

    def save(self) -> dict[str, Any]:
        return {
            "reductions": list(self.reductions.items()),
            "running": self.running,
            "is_whole": self.is_whole,
            "best_success": self.best_success,
        }

    def load(self, saved: dict[str, Any]) -> None:
        """Restore the tally. If the resume has changed `log.info`, the keys' totals start again from zero."""
        rows = len(self.running) if saved["reductions"] == list(self.reductions.items()) else 2
        self.running[:rows] = saved["running"][:rows].to(self.running)
        self.is_whole = saved["is_whole"].to(self.running.device)
        self.stays_whole = self.step_cap is None and bool(saved["is_whole"].all())
        self.best_success = saved["best_success"].to(self.no_success)


def _combine(reduction: Reduction, total: Tensor, count: Tensor, values: Tensor) -> Tensor:
    """Combine a step's values with the totals of `count` earlier steps. A mean is divided by the count at the end."""
    if reduction in ("max", "min"):
        extreme = torch.maximum(total, values) if reduction == "max" else torch.minimum(total, values)
        return torch.where(count > 0, extreme, values)
    return values if reduction == "last" else total + values


class LogTally:
    """Adds up the numbers in a simulator's `info["log"]`."""

    def __init__(self) -> None:
        self.numbers: list[tuple[str, float]] = []
        # For each device: the entries' names, and their values in the same order, in one tensor for each step.
        self.tensors: dict[torch.device, tuple[list[str], list[Tensor]]] = {}

    def add(self, info: Mapping[str, Any]) -> None:
        if not isinstance(log := info.get("log"), Mapping):
            return
        means: dict[torch.device, dict[str, Tensor]] = {}
        for key, value in log.items():
            name = str(key).strip("/")
            is_present = log.get(f"_{key}")
            if str(key).startswith("_"):
                continue
            if isinstance(value, int | float) and is_present is None:
                self.numbers.append((name, value))
                continue
            with suppress(TypeError, ValueError):  # skip entries that are not numbers
                values = to_tensor(value).float()
                values = values if is_present is None else values[to_tensor(is_present)]
                means.setdefault(values.device, {})[name] = values.mean() if values.dim() else values
        for device, by_name in means.items():
            names, steps = self.tensors.setdefault(device, ([], []))
            names.extend(by_name)
            steps.append(torch.stack(list(by_name.values())))

    def take(self) -> dict[str, tuple[float, int]]:
        """Return each entry's sum and count since the last call."""
        for names, steps in self.tensors.values():
            self.numbers += zip(names, torch.cat(steps).tolist())
        sums: dict[str, tuple[float, int]] = {}
        for name, value in self.numbers:
            if math.isfinite(value):
                total, count = sums.get(name, (0.0, 0))
                sums[name] = total + value, count + 1
        self.numbers, self.tensors = [], {}
        return sums
