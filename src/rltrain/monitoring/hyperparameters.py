"""Turns a run's settings into the columns of TensorBoard's HParams page.

Its filters fail on a column that holds numbers in some runs and text in others, and a run cannot know what the other
runs will hold. So a key has a column of numbers only if it can be nothing else. Any other key has a column of
text, and its numbers also go into a second column.
"""

from typing import Annotated, Any, get_args, get_origin

from rltrain.config.keys import flatten
from rltrain.config.settings import SECTIONS, RunSettings
from rltrain.envs.wrappers.stack import BUILT_IN
from rltrain.schema import Schema

_SHOWN = {"seed", "total_steps", "algo", "env", "network", "wrappers"}
# These may be null in a config, but every run has settled them by the time that it starts.
_SETTLED = {"env.num_envs", "network.layer_norm"}


def hyperparameters(settings: RunSettings) -> dict[str, str | float]:
    schemas = SECTIONS | {"algo": type(settings.algorithm())}
    schemas |= {f"wrappers.{name}": schema for name, (schema, _) in BUILT_IN.items()}
    columns: dict[str, str | float] = {}
    for key, value in flatten(settings.model_dump(include=_SHOWN)).items():
        section, _, name = key.rpartition(".")
        field = schemas.get(section, Schema).model_fields.get(name)
        if isinstance(value, int | float) and (key in _SETTLED or (field and _is_always_number(field.annotation))):
            columns[key] = value
            continue
        columns[key] = "null" if value is None else str(value)
        if isinstance(value, int | float) and not isinstance(value, bool):
            columns[f"{key} (number)"] = value
    return columns


def _is_always_number(annotation: Any) -> bool:
    return (get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation) in (int, float, bool)
