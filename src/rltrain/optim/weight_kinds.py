"""Tells a network's weight matrices from its biases and gains, and finds the weights that are stacks of copies."""

from collections.abc import Iterator

from torch import Tensor, nn

# A parameter with one of these in its name is no matrix, whatever its shape.
_NOT_MATRICES = ("bias", "log_std", "sigma")


def _parameters(network: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            yield module, name, parameter


def _is_shipped_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("rltrain.networks.")


def matrices(network: nn.Module, copies: int) -> set[Tensor]:
    """Return the weights that decay: matrices and kernels, but no bias, gain, temperature or scale of noise.

    Every parameter of a shipped layer has a first axis of copies, and so has any other if there are several `copies`.
    """
    return {
        parameter
        for module, name, parameter in _parameters(network)
        if parameter.dim() >= (3 if copies > 1 or _is_shipped_layer(module) else 2)
        and not isinstance(module, nn.LayerNorm | nn.RMSNorm)
        and not any(word in name for word in _NOT_MATRICES)
    }


def stacks(network: nn.Module, copies: int) -> set[Tensor]:
    """Return the weights whose first axis runs over independent layers, such as twin critics or agents."""
    return {
        parameter
        for module, name, parameter in _parameters(network)
        if copies > 1 or (_is_shipped_layer(module) and name in ("weight", "bias"))
    }
