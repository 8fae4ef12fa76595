"""The interface of an env backend. The rest of rltrain asks a source only for spaces and for batches of envs."""

from abc import ABC, abstractmethod
from typing import ClassVar

from rltrain.envs.building.description import probe_spaces
from rltrain.envs.factory import EnvFactory
from rltrain.envs.vector import VectorEnv
from rltrain.spaces.agents import Spaces


class EnvSource(ABC):
    """A batch may use `threads` cores. A worker that does not answer for `timeout` seconds counts as hung."""

    backend: ClassVar[str]  # the value of env.backend that selects this source
    evaluation_envs: ClassVar[int | None] = None  # the batch size for evaluation; None means the same as for training
    note = ""  # a line about the envs, for the banner
    is_on_device = False  # whether the envs compute on a GPU, and not on the host

    def __init__(self, factory: EnvFactory, threads: int, timeout: float, spaces: Spaces | None = None) -> None:
        self.factory = factory
        self.threads = threads
        self.timeout = timeout
        self.spaces = spaces or self.describe()

    @classmethod
    def recognizes(cls, factory: EnvFactory) -> bool:
        """Return whether this source is meant for this kind of env."""
        return True

    @classmethod
    def incompatibility(cls, factory: EnvFactory) -> str | None:
        """Return the reason why it cannot run an env that it recognises, or None if it can."""
        return None

    def describe(self) -> Spaces:
        """Return the spaces of a temporary copy, so that the envs that train start untouched."""
        return probe_spaces(self.factory)

    @abstractmethod
    def build(self, num_envs: int) -> VectorEnv: ...

    def size(self, asked: int) -> int:
        """Return how many envs a batch will have when `asked` are requested."""
        return asked

    def close(self) -> None:  # noqa: B027
        """Close any env that the source has built but not yet returned from `build`."""
