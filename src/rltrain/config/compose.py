"""Composes a run's settings outside Hydra's command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from hydra.types import RunMode
from hydra.version import VersionBase, setbase
from packaging.version import Version

from rltrain.config.composer.hydra_internals import Hydra
from rltrain.config.composer.hydra_job import as_job
from rltrain.config.composer.job_request import request_from
from rltrain.config.composer.loader import PRIMARY, Loader
from rltrain.config.composer.sources import GIVEN_GROUP, GIVEN_NAME, shipped_names
from rltrain.config.key_reference import algorithm_values
from rltrain.config.omega import escaped
from rltrain.config.overrides import protect_paths
from rltrain.config.request import Request
from rltrain.errors import InputError

if TYPE_CHECKING:
    from rltrain.algorithms.settings import AlgorithmSettings

HYDRA_BASE = "1.3"


def create_hydra(config_path: str | None = None, config_dir: str | None = None) -> Hydra:
    setbase(HYDRA_BASE)
    return Hydra("rltrain", Loader(config_path, config_dir))


@contextmanager
def composed(arguments: list[str], config: dict[str, Any] | None = None) -> Iterator[Request]:
    """Compose a run that is about to start, and set the variables of its `hydra.job.env_set` within this context."""
    overrides = protect_paths(arguments)
    if config:
        overrides.append(f"+{GIVEN_GROUP}={GIVEN_NAME}")
    # A Hydra application that calls this keeps its own version_base.
    with patch.object(VersionBase.instance(), "version_base", Version(HYDRA_BASE)):
        cfg = Loader(given=escaped(config)).load_job(PRIMARY, overrides)
    if cfg.hydra.mode == RunMode.MULTIRUN:
        raise InputError(
            "hydra.mode is MULTIRUN, and only the training command sweeps. Add hydra.mode=RUN for one run."
        )
    with as_job(cfg.hydra):
        yield request_from(cfg, cfg.hydra)


def compose(arguments: list[str], config: dict[str, Any] | None = None) -> Request:
    """Return the request that these overrides make. `config` acts as an experiment file does."""
    with composed(arguments, config) as request:
        return request


def shipped_algorithms() -> "list[AlgorithmSettings]":
    """Return the settings of each shipped algorithm, with no preset."""
    from rltrain.algorithms.lookup import parse_settings  # imported late, because it imports torch

    return [parse_settings(algorithm_values(name)) for name in shipped_names("algo")]
