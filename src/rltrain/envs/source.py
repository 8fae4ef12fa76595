"""Where a run's envs come from. The rest of rltrain asks a source for spaces and for batches, and nothing else."""

from abc import ABC, abstractmethod
from typing import ClassVar

from rltrain.envs.building.description import probe_spaces
from rltrain.envs.factory import EnvFactory
from rltrain.envs.vector import VectorEnv
from rltrain.spaces.agents import Spaces


class EnvSource(ABC):
    """`threads` is what a batch may use, and `timeout` the seconds after which a silent process counts as hung."""

    backend: ClassVar[str]  # its value of env.backend
    # How many envs evaluate together. None is as many as train.
    evaluation_envs: ClassVar[int | None] = None
    note = ""  # for the banner

    def __init__(self, factory: EnvFactory, threads: int, timeout: float, spaces: Spaces | None = None) -> None:
        self.factory = factory
        self.threads = threads
        self.timeout = timeout
        self.spaces = spaces or self.describe()

    @classmethod
    def recognizes(cls, factory: EnvFactory) -> bool:
        """Whether this is the kind of env that it is for."""
        return True

    @classmethod
    def incompatibility(cls, factory: EnvFactory) -> str | None:
        """Why it would not be right for an env that it recognises, or None."""
        return None

    def describe(self) -> Spaces:
        """From a copy that is built for the purpose and closed, so that the envs that train begin untouched."""
        return probe_spaces(self.factory)

    @abstractmethod
    def build(self, num_envs: int) -> VectorEnv: ...

    def size(self, asked: int) -> int:
        """How many envs a batch will have."""
        return asked

    def close(self) -> None:  # noqa: B027
        """Whatever it holds and has not handed on in a batch."""
