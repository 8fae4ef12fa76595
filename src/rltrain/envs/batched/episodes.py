"""Adds up a simulator's episodes on its own device. The host waits for them only when it takes them."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from rltrain.envs.batched.values import info_column, to_tensor
from rltrain.envs.episode_info import SUCCESS_KEYS, SUCCESS_RATE, Reductions
from rltrain.envs.vector import Episode
from rltrain.errors import InputError


class EpisodeTally:
    """An episode that reaches the `step_cap` is counted there, since the simulator cannot be made to end it."""

    def __init__(self, num_envs: int, reductions: Reductions, step_cap: int | None, device: torch.device) -> None:
        self.reductions = reductions
        self.step_cap = step_cap
        precision = torch.float64 if device.type == "cpu" else torch.float32
        # The return, the length, and for each key its total and how many steps gave it: [2 + 2 × keys, envs].
        self.running = torch.zeros(2 + 2 * len(reductions), num_envs, dtype=precision, device=device)
        self.is_whole = torch.ones(num_envs, dtype=torch.bool, device=device)
        self.no_success = torch.full((num_envs,), torch.nan, dtype=precision, device=device)
        self.steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def begin(self, were_reset: bool) -> None:
        """Episodes that go on from before are not counted."""
        self.is_whole = (self.running[1] == 0) | were_reset
        self.running = torch.zeros_like(self.running)
        self.steps = []

    def add(self, reward: Tensor, done: Tensor, is_real: Tensor | None, info: Mapping[str, Any]) -> None:
        """Each is [envs]. A row that is not `is_real` took no step."""
        running = self.running
        running[0].add_(reward)
        running[1].add_(1 if is_real is None else is_real)
        for total, count, (key, reduction) in zip(running[2::2], running[3::2], self.reductions.items()):
            if (values := info_column(info, key, done)) is not None:
                is_given = ~values.isnan() if is_real is None else ~values.isnan() & is_real
                total.copy_(torch.where(is_given, values if reduction == "last" else total + values, total))
                count.add_(is_given)
        ended = done if self.step_cap is None else done | (running[1] >= self.step_cap)
        self.steps.append((ended & self.is_whole, running, self._success(info, done)))
        self.running = running.masked_fill(ended, 0)
        self.is_whole = self.is_whole | ended

    def _success(self, info: Mapping[str, Any], done: Tensor) -> Tensor:
        for key in SUCCESS_KEYS:
            with suppress(InputError):  # nobody asked for it, so it may mean something else
                if (values := info_column(info, key, done)) is not None:
                    return values.to(self.running.dtype, copy=True)
        return self.no_success

    def take(self) -> list[Episode]:
        """Those that have ended, in order."""
        if not self.steps:
            return []
        ended, running, success = (torch.stack(each).cpu() for each in zip(*self.steps))
        self.steps = []
        steps, envs = ended.nonzero(as_tuple=True)
        rows = zip(envs.tolist(), running[steps, :, envs].tolist(), success[steps, envs].tolist())
        return [self._episode(*row) for row in rows]

    def _episode(self, env: int, totals: list[float], success: float) -> Episode:
        measures = {
            f"info/{key}": total / count if reduction == "mean" else total
            for total, count, (key, reduction) in zip(totals[2::2], totals[3::2], self.reductions.items())
            if count
        }
        if not math.isnan(success):
            measures[SUCCESS_RATE] = success
        return Episode(env, totals[:1], totals[0], int(totals[1]), measures)

    def save(self) -> dict[str, Any]:
        return {"reductions": list(self.reductions.items()), "running": self.running, "is_whole": self.is_whole}

    def load(self, saved: dict[str, Any]) -> None:
        """If other keys are asked for now, those count from here on."""
        rows = len(self.running) if saved["reductions"] == list(self.reductions.items()) else 2
        self.running[:rows] = saved["running"][:rows].to(self.running)
        self.is_whole = saved["is_whole"].to(self.running.device)


class LogTally:
    """Adds up the numbers in a simulator's `info["log"]`."""

    def __init__(self) -> None:
        self.values: dict[str, list[Tensor]] = {}

    def add(self, info: Mapping[str, Any]) -> None:
        if not isinstance(log := info.get("log"), Mapping):
            return
        for name, value in log.items():
            if not str(name).startswith("_"):
                with suppress(TypeError, ValueError):  # text, for one
                    mean = self._mean(to_tensor(value).float(), log.get(f"_{name}"))
                    self.values.setdefault(str(name).strip("/"), []).append(mean)

    @staticmethod
    def _mean(values: Tensor, is_given: Any) -> Tensor:
        return (values if is_given is None else values[to_tensor(is_given)]).mean()

    def take(self) -> dict[str, tuple[float, int]]:
        """Each one's sum over the steps that gave it, and their number."""
        found = {}
        for name, means in self.values.items():
            stacked = torch.stack([mean.to(means[-1].device) for mean in means]).cpu().double()
            finite = stacked[stacked.isfinite()]
            found[name] = finite.sum().item(), len(finite)
        self.values = {}
        return found
