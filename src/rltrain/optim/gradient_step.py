"""The gradient step through which every algorithm changes its weights."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rltrain.compile.compiler import Compiler
from rltrain.errors import DivergedError, RunError
from rltrain.maths.trees import Tensors
from rltrain.optim.optimizer import Optimizer
from rltrain.runtime.ranks import Ranks

log = logging.getLogger("rltrain")

Loss = Callable[..., tuple[Tensor, Tensors]]

MAX_METRICS = 64


class _Outputs(dict[str, Tensor]):
    """The dict that a loss returned. It explains the error if a user's loss omits an entry that the algorithm reads."""

    loss_name: str

    def __missing__(self, name: str) -> Tensor:
        raise RunError(
            f'{self.loss_name} must return "{name}" in its dict, because the algorithm reads it. '
            "Return the dict of the loss that it overrides, with your own entries added: logs | {...}."
        )


class GradientStep:
    """Computes a loss and its gradient, averages over ranks, clips, and steps the optimiser, all in one graph.

    `loss(*arguments)` returns the loss, with one entry for each copy of the weights, and a dict of tensors, which the
    step returns. Those named like a log tag ("loss/critic") are also averaged on the device until `report` is called. A
    loss must keep its shapes fixed, never call `.item()` or branch on a tensor, and take its noise as an argument.
    """

    def __init__(self, loss: Loss, optimizer: Optimizer, norm_tag: str, compiler: Compiler, ranks: Ranks) -> None:
        self.loss = loss
        self.loss_name = getattr(loss, "__qualname__", "the loss")
        self.optimizer = optimizer
        self.norm_tag = norm_tag
        self.ranks = ranks
        self.tags: list[str] = []
        self.totals = optimizer.weights.new_zeros(MAX_METRICS)
        self.calls = self.totals.new_zeros((), dtype=torch.int64)  # a tensor, so that a graph can count them
        self.loaded: tuple[list[str], list[float], int] | None = None  # a checkpoint's tags, totals and calls
        self.before_call: Callable[[], None] | None = None
        self.limits: dict[str, tuple[float, str]] = {}
        if optimizer.parameters:  # with none, all are frozen, and the loss is computed only for what it returns
            compiler.builder.flat_vectors.append(optimizer.weights)
        self.compiled_whole = compiler(self._whole, self.loss_name)
        self.compiled_gradient = compiler(self._gradient, self.loss_name)
        self.compiled_apply = compiler(self._apply, "The optimiser") if optimizer.compiles else self._apply
        if not optimizer.compiles:
            self.compiled_whole = self._with_eager_optimizer

    def __call__(self, *arguments: Any) -> Tensors:
        if self.before_call:
            self.before_call()
        step = self.compiled_whole if self.ranks.count == 1 else self._across_ranks
        outputs = _Outputs(step(*arguments))
        outputs.loss_name = self.loss_name
        return outputs

    def _with_eager_optimizer(self, *arguments: Any) -> Tensors:
        gradient, metrics, outputs = self.compiled_gradient(*arguments)
        self._apply(gradient, metrics)
        return outputs

    def _across_ranks(self, *arguments: Any) -> Tensors:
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
        parameters = self.optimizer.parameters
        with torch.set_grad_enabled(bool(parameters)):
            loss, outputs = _checked(self.loss(*arguments))
            gradients = torch.autograd.grad(loss.sum(), parameters, materialize_grads=True) if parameters else ()
        outputs = {
            name: value.detach().float().mean() if "/" in name else value.detach() for name, value in outputs.items()
        }
        self.tags = [name for name in outputs if "/" in name]
        metrics = torch.stack([outputs[tag] for tag in self.tags]) if self.tags else loss.new_zeros(0)
        return self.optimizer.flatten(gradients), metrics, outputs

    @torch.no_grad()
    def _apply(self, gradient: Tensor, metrics: Tensor) -> Tensor:
        self.calls.add_(1)
        norm = self.optimizer.step(gradient) if self.optimizer.parameters else metrics.new_zeros(())
        padded = torch.cat([metrics, norm[None], metrics.new_zeros(MAX_METRICS - len(metrics) - 1)])
        # The totals freeze at the first NaN, before it spreads, so that `check` can name its source.
        self.totals.copy_(torch.where(self.totals.isfinite().all(), self.totals + padded, self.totals))
        return norm

    def check(self) -> dict[str, float]:
        """Return the mean of each metric since the last report. Raise if one is not finite."""
        if not (calls := int(self.calls)):
            return {}
        totals = self.totals.tolist()
        if self.loaded and self.loaded[0] != self.tags:  # the loss was edited, so the checkpoint's share is left out
            _, earlier_totals, earlier_calls = self.loaded
            totals = [total - earlier for total, earlier in zip(totals, earlier_totals)]
            calls -= earlier_calls
        means = {tag: total / calls for tag, total in zip([*self.tags, self.norm_tag], totals)}
        for tag, mean in means.items():
            if not math.isfinite(mean):
                raise DivergedError(f"{tag} became {mean}. Lower algo.lr, or normalise the observations and rewards.")
        return means

    def warn_above(self, tag: str, limit: float, advice: str) -> None:
        """Warn once when the reported mean of `tag` exceeds `limit`. Checking only at reports needs no device sync."""
        self.limits[tag] = limit, advice

    def report(self) -> dict[str, float]:
        means = self.check()
        for tag, (limit, advice) in list(self.limits.items()):
            if means.get(tag, limit) > limit:
                log.warning("%s is %.2g: %s", tag, means[tag], advice)
                del self.limits[tag]
        self.totals.zero_()
        self.calls.zero_()
        self.loaded = None
        return means

    def save(self) -> dict[str, Any]:
        """Return what has been summed since the last report, so that a resumed run logs the same means."""
        return {"tags": self.tags, "totals": self.totals, "calls": int(self.calls)}

    def load(self, saved: dict[str, Any]) -> None:
        self.tags = list(saved["tags"])
        self.totals.copy_(saved["totals"])
        self.calls.fill_(saved["calls"])
        self.loaded = self.tags, saved["totals"].tolist(), saved["calls"]


def _checked(result: Any) -> tuple[Tensor, Tensors]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise RunError('a loss should return a tensor and a dict to log, as in `return loss, {"loss/mine": loss}`.')
    for name, value in result[1].items():
        if not isinstance(value, Tensor):
            raise RunError(f"a loss can log only tensors, and {name} is a {type(value).__name__}. Leave out .item().")
    if sum("/" in name for name in result[1]) >= MAX_METRICS:
        raise RunError(f"a loss can log at most {MAX_METRICS - 1} numbers.")
    return result
