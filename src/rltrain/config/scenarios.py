"""Reads the file of scenarios that `eval.options` may name. A run stores the list, and never reads it again."""

from pathlib import Path
from typing import Any

from rltrain.config.yaml_files import read_values
from rltrain.errors import InputError


def read_scenarios(options: Any) -> Any:
    """Return the list in the file that `options` names, or `options` itself if it is not a file's name."""
    if not isinstance(options, str):
        return options
    path = Path(options).expanduser()
    if not path.is_file():
        raise InputError(
            f"eval.options={options} is not a file. Give a YAML file, or a list such as [{{day:1}},{{day:2}}]."
        )
    scenarios, _ = read_values(path)
    if not (scenarios and isinstance(scenarios, list) and all(isinstance(scenario, dict) for scenario in scenarios)):
        raise InputError(f"{path} should be a list of the options for reset, with a line such as `- day: 1` for each.")
    return scenarios
