"""Fills a composed config with the defaults that the settings classes declare.

A key that the user removed with `~` is among the `explicit_keys` and yet missing. It is refused, and not filled in.
"""

from collections.abc import Collection
from typing import Any

from rltrain.config.composer.sources import shipped_names
from rltrain.config.keys import find
from rltrain.config.omega import from_omega, to_omega
from rltrain.config.settings import SECTIONS
from rltrain.errors import InputError
from rltrain.schema import Schema


def add_run_defaults(values: dict[str, Any], explicit_keys: Collection[str] = ()) -> None:
    """Add, in place, the default of each missing key outside `algo`."""
    for heading, schema in SECTIONS.items():
        if heading and "." not in heading and heading not in explicit_keys:
            values.setdefault(heading, {})
        section = find(values, heading) if heading else values
        if isinstance(section, dict):
            _fill(section, schema.defaults(), heading, explicit_keys)


def add_algorithm_defaults(values: dict[str, Any], yaml_kind: str | None, explicit_keys: Collection[str] = ()) -> None:
    """Add, in place, the default of each missing key under `algo`. This imports the algorithm, and so torch.

    `yaml_kind` is the kind in the shipped YAML that was chosen. `algo.kind` may have replaced it with another class.
    """
    from rltrain.algorithms.lookup import settings_class

    if not isinstance(algo := values.get("algo"), dict):
        return
    kind = algo.get("kind")
    if "${" in str(kind):
        kind = from_omega(to_omega(values), resolve=True)["algo"]["kind"]
    defaults = settings_class(algo | {"kind": kind}).defaults()
    if yaml_kind not in (None, kind):
        schema = settings_class({"kind": kind})  # without the keys of extensions
        yaml_schema = settings_class({"kind": yaml_kind})
        if algo.get("name") in shipped_names("algo") and not _fits(schema, yaml_schema, algo):
            base = _shipped_base(schema).__name__.removesuffix("Settings")
            raise InputError(
                f"algo.kind={kind} does not fit algo={algo['name']}: it builds on {base}. "
                f"Choose an algo= based on {base}, or add algo.kind={yaml_kind} to train without that class."
            )
        # A class may repeat the keys of the chosen algorithm without being its subclass.
        if not issubclass(schema, yaml_schema) and yaml_schema.model_fields.keys() <= schema.model_fields.keys():
            defaults |= yaml_schema.defaults()
    labels = {name: algo[name] for name in ("name", "kind") if name in algo}
    _fill(algo, labels | defaults, "algo", explicit_keys)


def _fill(section: dict[str, Any], defaults: dict[str, Any], heading: str, explicit_keys: Collection[str]) -> None:
    """Fill the section, and put its keys in the order of their declarations."""
    for name in defaults:
        if name not in section and (key := f"{heading}.{name}".lstrip(".")) in explicit_keys:
            raise InputError(f"{key} is missing. Set it on the command line or in your YAML.")
    filled = defaults | section
    section.clear()
    section.update(filled)


def _shipped_base(schema: type[Schema]) -> type[Schema]:
    return next(base for base in schema.__mro__ if issubclass(base, Schema) and base.__module__.startswith("rltrain."))


def _fits(schema: type[Schema], yaml_schema: type[Schema], algo: dict[str, Any]) -> bool:
    """Return whether the class accepts every key of `algo=`.

    A user's class may add keys, but its shipped base must have none that both `algo=` and the config lack.
    """
    yaml_keys = yaml_schema.model_fields.keys()
    further_keys = _shipped_base(schema).model_fields.keys() - yaml_keys - algo.keys()
    return yaml_keys <= schema.model_fields.keys() and not (further_keys and ":" in algo["kind"])
