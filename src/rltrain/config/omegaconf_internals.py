"""Everything that rltrain takes from OmegaConf's private modules."""

from typing import Any

from omegaconf._utils import get_yaml_loader
from omegaconf.basecontainer import BaseContainer

__all__ = ["get_yaml_loader", "resolvers"]


def resolvers() -> dict[str, Any]:
    """Return the resolvers by name. Each takes the root, the parent, the node, its arguments, and those as text.

    Do not keep the dict: a launcher's job replaces it with the sweep's.
    """
    return BaseContainer._resolvers
