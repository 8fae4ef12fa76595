"""Lists config keys with their defaults and descriptions, for `--help` and the manual."""

from pathlib import Path
from typing import Any

from rltrain.config.composer.sources import CONF, shipped_names
from rltrain.config.yaml_files import read_yaml
from rltrain.errors import InputError, suggest
from rltrain.schema import Schema

_ALGORITHM_FOLDERS = (CONF / "algo", Path("algo"), Path("conf", "algo"))


def describe_keys(schema: type[Schema], values: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Return each key's default, as YAML writes it, and its description. The `values` replace the class's defaults."""
    declarations = schema.declarations()
    descriptions = {name: declaration.description for name, declaration in declarations.items()}
    defaults = {name: declaration.default for name, declaration in declarations.items()}
    for name, field in schema.model_fields.items():
        if name not in declarations and not field.is_required():  # a user's class may give a plain default
            descriptions[name] = field.description or ""
            defaults[name] = field.get_default(call_default_factory=True)
    return {name: (_as_yaml(value), descriptions.get(name, "")) for name, value in (defaults | values).items()}


def _as_yaml(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and value >= 10_000:
        return f"{value:_}"
    return "null" if value is None else "???" if value is ... else str(value)


def _algorithm_file(name: str) -> Path:
    for folder in _ALGORITHM_FOLDERS:
        for suffix in (".yaml", ".yml"):
            if (path := folder / f"{name}{suffix}").is_file():
                return path
    raise InputError(f"unknown algo {name}. {suggest(name, shipped_names('algo'))}")


def algorithm_title(name: str) -> str:
    """Return the comment on the first line of the algorithm's YAML, or else its name."""
    line = read_yaml(_algorithm_file(name))[1].partition("\n")[0]
    return line.removeprefix("# ") if line.startswith("#") else name


def algorithm_values(name: str) -> dict[str, Any]:
    """Return what the algorithm's YAML sets, together with the files that it builds on."""
    values = read_yaml(_algorithm_file(name))[0]
    inherited: dict[str, Any] = {}
    for parent in values.pop("defaults", []):
        if isinstance(parent, str) and parent not in ("_self_", name):
            inherited |= algorithm_values(parent)
    return inherited | values


def algorithm_keys(name: str) -> dict[str, tuple[str, str]]:
    from rltrain.algorithms.lookup import settings_class  # imported late, because it imports torch

    values = algorithm_values(name)
    return class_keys(settings_class(values), values)


def class_keys(schema: Any, values: dict[str, Any]) -> dict[str, tuple[str, str]]:
    """Describe the keys of an algorithm's settings class, and those that would add an extension to it."""
    from rltrain.algorithms.lookup import possible_extensions

    keys = describe_keys(schema, values)
    for switch, description in possible_extensions(schema).items():
        keys.setdefault(switch, ("false", description))
    return {f"algo.{key}": entry for key, entry in keys.items() if key not in ("name", "kind")}
