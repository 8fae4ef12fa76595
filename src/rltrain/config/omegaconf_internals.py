"""Everything that rltrain takes from OmegaConf's private modules."""

from omegaconf._utils import get_yaml_loader

__all__ = ["get_yaml_loader"]
