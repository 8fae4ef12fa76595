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
from rltrain.config.composer.presets import shipped_ancestry
from rltrain.config.composer.sources import CONF, GIVEN_GROUP, GIVEN_NAME, shipped_names
from rltrain.config.omega import escaped
from rltrain.config.overrides import protect_paths
from rltrain.config.request import Request
from rltrain.config.yaml_files import read_yaml
from rltrain.errors import InputError

if TYPE_CHECKING:
    from rltrain.algorithms.settings import AlgorithmSettings

HYDRA_BASE = "1.3"


def create_hydra(config_path: str | None = None, config_dir: str | None = None) -> Hydra:
    setbase(HYDRA_BASE)
    return Hydra("rltrain", Loader(config_path, config_dir))


@contextmanager
def composed(arguments: list[str], config: dict[str, Any] | None = None) -> Iterator[Request]:
    """As `compose`, for a run that is to start. Its `hydra.job.env_set` holds within this."""
    overrides = protect_paths(arguments) + [f"+{GIVEN_GROUP}={GIVEN_NAME}"] * bool(config)
    with patch.object(VersionBase.instance(), "version_base", Version(HYDRA_BASE)):
        cfg = Loader(given=escaped(config)).load_job(PRIMARY, overrides)
    if cfg.hydra.mode == RunMode.MULTIRUN:
        raise InputError(
            "hydra.mode is MULTIRUN, and only the training command sweeps. Add hydra.mode=RUN for one run."
        )
    with as_job(cfg.hydra):
        yield request_from(cfg, cfg.hydra)


def compose(arguments: list[str], config: dict[str, Any] | None = None) -> Request:
    """`config` counts as an experiment file does. A Hydra application that calls this keeps its own version_base."""
    with composed(arguments, config) as request:
        return request


def shipped_algorithms() -> "list[AlgorithmSettings]":
    """Each algorithm's settings, as its YAML has them."""
    from rltrain.algorithms.lookup import parse_settings

    def read(name: str) -> dict[str, Any]:
        layers = [read_yaml(CONF / "algo" / f"{each}.yaml")[0] for each in reversed(shipped_ancestry(name))]
        return {key: value for layer in layers for key, value in layer.items() if key != "defaults"}

    return [parse_settings(values) for values in map(read, shipped_names("algo"))]
