"""Removes the work that a policy would repeat at every call, once its weights can no longer change."""

from functools import cache

from torch import nn

from rltrain.maths.normalizers import Moments


def freeze(network: nn.Module) -> None:
    """Speed up acting on one env, where Python's overhead is most of the time. No result changes.

    Call it only on rltrain's own networks, since a user's code might replace a tensor or update a normaliser.
    """
    for module in network.modules():
        # torch finds these only after Python's usual lookup has failed, which takes ten times as long.
        vars(module).update(module.named_children())
        vars(module).update(module.named_parameters(recurse=False))
        vars(module).update(module.named_buffers(recurse=False))
        if isinstance(module, Moments):
            vars(module)["inverse_std"] = cache(module.inverse_std)
