"""The one way that any algorithm changes its weights."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rltrain.engine.compiler import Compiler
from rltrain.engine.optimizer import Optimizer
from rltrain.engine.ranks import Ranks
from rltrain.errors import RunError
from rltrain.maths.trees import Tensors

log = logging.getLogger("rltrain")

Loss = Callable[..., tuple[Tensor, Tensors]]

MAX_METRICS = 64


class GradientStep:
    """Loss, gradients, the average over ranks, clipping and the optimiser: one graph when compiled.

    `loss(*arguments)` returns the loss, one entry for each copy of the weights, and named tensors. Those named
    like a log tag ("loss/critic") are averaged on the device until `report` is called. All are returned.

    A loss must keep its shapes fixed, never call `.item()` or branch on a tensor, and take its noise as an argument.
    """

    def __init__(self, loss: Loss, optimizer: Optimizer, norm_tag: str, compiler: Compiler, ranks: Ranks) -> None:
        self.loss = loss
        self.optimizer = optimizer
        self.norm_tag = norm_tag
        self.ranks = ranks
        self.tags: list[str] = []
        self.totals = optimizer.weights.new_zeros(MAX_METRICS)
        self.calls = 0
        self.limits: dict[str, tuple[float, str]] = {}
        compiler.flat_vectors.append(optimizer.weights)
        self.compiled_whole = compiler(self._whole)
        self.compiled_gradient = compiler(self._gradient)
        self.compiled_apply = compiler(self._apply)

    def __call__(self, *arguments: Any) -> Tensors:
        self.calls += 1
        if self.ranks.count == 1:
            return self.compiled_whole(*arguments)
        gradient, metrics, outputs = self.compiled_gradient(*arguments)
        # The metrics travel with the gradient, so that a decision based on them is the same on every rank.
        mean = self.ranks.sum(torch.cat([gradient.flatten(), metrics])) / self.ranks.count
        metrics = mean[gradient.numel() :].clone()
        gradient = mean[: gradient.numel()].view_as(gradient)
        self.compiled_apply(gradient, metrics)
        return outputs | dict(zip(self.tags, metrics))

    def _whole(self, *arguments: Any) -> Tensors:
        gradient, metrics, outputs = self._gradient(*arguments)
        self._apply(gradient, metrics)
        return outputs

    def _gradient(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensors]:
        with torch.enable_grad():
            loss, outputs = _checked(self.loss(*arguments))
            gradients = torch.autograd.grad(loss.sum(), self.optimizer.parameters, materialize_grads=True)
        outputs = {
            name: value.detach().float().mean() if "/" in name else value.detach() for name, value in outputs.items()
        }
        self.tags = [name for name in outputs if "/" in name]
        metrics = torch.stack([outputs[tag] for tag in self.tags]) if self.tags else loss.new_zeros(0)
        return self.optimizer.flatten(gradients), metrics, outputs

    @torch.no_grad()
    def _apply(self, gradient: Tensor, metrics: Tensor) -> Tensor:
        norm = self.optimizer.step(gradient)
        padded = torch.cat([metrics, norm[None], metrics.new_zeros(MAX_METRICS - len(metrics) - 1)])
        # The totals freeze at the first NaN, before it spreads, so that `check` can name its source.
        self.totals.copy_(torch.where(self.totals.isfinite().all(), self.totals + padded, self.totals))
        return norm

    def check(self) -> dict[str, float]:
        """The mean of each metric since the last report. Raises if one is not finite."""
        if not self.calls:
            return {}
        means = {tag: total / self.calls for tag, total in zip([*self.tags, self.norm_tag], self.totals.tolist())}
        for tag, mean in means.items():
            if not math.isfinite(mean):
                raise RunError(f"{tag} became {mean}. Lower algo.lr, or normalise the observations and rewards.")
        return means

    def warn_above(self, tag: str, limit: float, advice: str) -> None:
        """Warn, once, when a reported mean exceeds `limit`. Watching it there costs no host sync."""
        self.limits[tag] = limit, advice

    def report(self) -> dict[str, float]:
        means = self.check()
        for tag, (limit, advice) in list(self.limits.items()):
            if means.get(tag, limit) > limit:
                log.warning("%s is %.2g: %s", tag, means[tag], advice)
                del self.limits[tag]
        self.totals.zero_()
        self.calls = 0
        return means


def _checked(result: Any) -> tuple[Tensor, Tensors]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError('a loss should return a tensor and a dict to log, as in `return loss, {"loss/mine": loss}`.')
    for name, value in result[1].items():
        if not isinstance(value, Tensor):
            raise TypeError(f"a loss can log only tensors, and {name} is a {type(value).__name__}. Leave out .item().")
    if sum("/" in name for name in result[1]) >= MAX_METRICS:
        raise ValueError(f"a loss can log at most {MAX_METRICS - 1} numbers.")
    return result
