"""Runs the torch optimiser that `algo.optimizer=module:Class` names."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from rltrain.errors import InputError
from rltrain.optim.optimizer import Optimizer
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error


class TorchOptimizer(Optimizer):
    """Hands the averaged and clipped gradient to `Class(parameters, lr=lr, **kwargs)`, which steps eagerly.

    The class gets each copy in one of the `stacks` as a tensor of its own, so it sees the shapes of torch's own layers.
    If `weight_decay` is given, it replaces the class's own.
    """

    compiles = False

    def __init__(
        self, *arguments: Any, target: str, kwargs: Mapping[str, Any], stacks: Collection[Tensor], **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.target = target
        self.kwargs = kwargs
        self.is_stack = [parameter in stacks for parameter in self.parameters]
        self.replaces_decay = options.get("weight_decay") is not None
        self.state: Any = None

    def allocate(self) -> None:
        """Import and build the class. So a policy that only acts needs neither the class nor the user's trust in it."""
        if not self.parameters:
            return
        try:
            trial = self._pieces(self.weights.clone())
            for piece in trial:
                piece.grad = torch.ones_like(piece)
            self._build(trial).step()
        except InputError:
            raise
        except Exception as error:
            cause = f": {error}" if self.target.startswith("torch.") else describe_error(error)
            raise InputError(
                f"algo.optimizer={self.target} raised{cause}\nIt must be a torch optimiser that is "
                "built as Class(parameters, lr=lr, **algo.optimizer_kwargs), and steps without a closure."
            ) from error
        pieces = self._pieces(self.weights)
        self.state = _State(self._build(pieces), pieces, float(self.lr), self.replaces_decay)

    def _pieces(self, flat: Tensor) -> list[Tensor]:
        """Split [copies, size] into the views that the class steps."""
        views = zip(self.unflatten(flat), self.is_stack)
        return [piece.detach() for view, is_stack in views for piece in (view.unbind() if is_stack else [view])]

    def _build(self, pieces: list[Tensor]) -> torch.optim.Optimizer:
        lr = float(self.lr)
        parameters: list[Any] = [piece.requires_grad_() for piece in pieces]
        if self.factors is not None:
            by_factor: dict[float, list[Tensor]] = {}
            for piece, factors in zip(pieces, self._pieces(self.factors)):
                by_factor.setdefault(float(factors.flatten()[0]), []).append(piece)
            parameters = [{"params": group, "lr": lr * factor} for factor, group in by_factor.items()]
        return import_object(self.target)(parameters, lr=lr, **copy.deepcopy(self.kwargs))

    def descend(self, gradient: Tensor) -> None:
        self.state.step(self._pieces(gradient), float(self.lr))

    def state_by_name(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        positions = {names[parameter]: position for position, parameter in enumerate(self.parameters)}
        saved = [self.state.optimizer.state_dict()] if self.state else []
        return {"lr": self.lr, "positions": positions, "state_dict": saved}

    def load(self, names: Mapping[Tensor, str], saved: Mapping[str, Any]) -> None:
        if saved["positions"] != self.state_by_name(names)["positions"]:
            raise InputError(
                f"the network's weights have changed their order, which the state of {self.target} depends on. "
                "Restore the network's code, or start a new run with init_from."
            )
        self.lr.copy_(saved["lr"])
        self.state.optimizer.load_state_dict(*saved["state_dict"])


class _State:
    """A torch optimiser, with the values of its groups that follow the run's settings rather than a checkpoint."""

    def __init__(self, optimizer: torch.optim.Optimizer, pieces: list[Tensor], lr: float, replaces_decay: bool) -> None:
        self.optimizer = optimizer
        self.pieces = pieces
        self.views = [piece.detach() for piece in pieces]  # these stay in the flat vector, whatever the class does
        self.factors = [float(group["lr"]) / lr if lr else 1.0 for group in optimizer.param_groups]
        self.decays = [
            {"weight_decay": 0.0 if replaces_decay else group["weight_decay"]} if "weight_decay" in group else {}
            for group in optimizer.param_groups
        ]

    def step(self, gradients: list[Tensor], lr: float) -> None:
        for group, factor, decay in zip(self.optimizer.param_groups, self.factors, self.decays):
            group.update(decay, lr=lr * factor)
        for piece, gradient in zip(self.pieces, gradients):
            piece.grad = gradient
        self.optimizer.step()
        self.optimizer.zero_grad()
        for piece, view in zip(self.pieces, self.views):
            if piece.data_ptr() != view.data_ptr():  # the class has assigned to `data`
                piece.data = view.copy_(piece.detach())
