"""Reads the file of scenarios that `eval.options` may name. A run stores the list, and never reads it again."""

import re
from pathlib import Path
from typing import Any

import yaml

from rltrain.config.yaml_files import read_values
from rltrain.errors import InputError

# YAML reads 010 as 8, 12:30 as 750, and the country code NO as false.
_MISREAD = re.compile(r"[-+]?0\d+|\d+(:\d\d?)+|NO|ON")


def read_scenarios(options: Any) -> Any:
    """Return the list in the file that `options` names, or `options` itself if it is not a file's name."""
    if not isinstance(options, str):
        return options
    path = Path(options).expanduser()
    if not path.is_file():
        raise InputError(
            f"eval.options={options} is not a file. Give a YAML file, or a list such as [{{day:1}},{{day:2}}]."
        )
    scenarios, text = read_values(path)
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken) and token.plain and token.start_mark and _MISREAD.fullmatch(token.value):
            raise InputError(
                f"{path}, line {token.start_mark.line + 1}: YAML would misread {token.value}. "
                "Put it in quotes if it is text, or write it as a plain number."
            )
    if not (scenarios and isinstance(scenarios, list) and all(isinstance(scenario, dict) for scenario in scenarios)):
        raise InputError(f"{path} should be a list of the options for reset, with a line such as `- day: 1` for each.")
    return scenarios
