"""Gives today's default to each key that a user's own YAML leaves out, where that YAML replaces one of conf/."""

import copy
import re
from collections.abc import Collection
from functools import cache
from typing import Any, get_type_hints

from rltrain.config.composer.presets import shipped_ancestry
from rltrain.config.composer.sources import CONF, shipped_names
from rltrain.config.keys import find
from rltrain.config.yaml_files import read_yaml
from rltrain.errors import InputError


def add_defaults(values: dict[str, Any], typed: Collection[str]) -> None:
    """Change `values` in place, so that such a file keeps working when a release adds a key.

    A key that is `typed` and yet missing was removed with `~`. It stays missing, for the schema to refuse.
    """

    def fill(section: dict[str, Any], defaults: dict[str, Any], prefix: str) -> None:
        for key, default in defaults.items():
            if key not in section and default != "???" and f"{prefix}{key}" not in typed:
                section[key] = copy.deepcopy(default)
            elif isinstance(section.get(key), dict) and isinstance(default, dict):
                fill(section[key], default, f"{prefix}{key}.")

    fill(values, _read("train") | {"wrappers": {}}, "")
    if isinstance(memory := find(values, "network.memory"), dict) and "cell" in memory:
        fill(memory, _read("network/gru")["memory"], "network.memory.")
    if isinstance(algo := values.get("algo"), dict):
        _check_own_class(algo)
        fill(algo, _algorithm_defaults(algo.get("kind"), algo.get("name")), "algo.")


def _check_own_class(algo: dict[str, Any]) -> None:
    """Refuse a user's class that builds on another algorithm than the one whose YAML was chosen."""
    from rltrain.algorithms.lookup import find_algorithm

    kind, name = algo.get("kind"), algo.get("name")
    if ":" not in str(kind) or name not in shipped_names("algo"):
        return
    own = find_algorithm(kind)
    base = next(each for each in own.__mro__ if each.__module__.startswith("rltrain."))
    shipped_kind = next(filter(None, (_read(f"algo/{each}").get("kind") for each in shipped_ancestry(name))))
    own_keys, base_keys, chosen_keys = (
        getattr(get_type_hints(each)["settings"], "model_fields", {}).keys()
        for each in (own, base, find_algorithm(shipped_kind))
    )
    if own_keys and (base_keys - chosen_keys - algo.keys() or (chosen_keys - own_keys) & algo.keys()):
        raise InputError(
            f"algo.kind={kind} does not fit algo={name}: {own.__name__} builds on {base.__name__}. "
            f"Choose an algo= that has that one's keys, or add algo.kind={shipped_kind} to train without your class."
        )


def _algorithm_defaults(kind: Any, name: Any) -> dict[str, Any]:
    """Return the values of the YAML of this name, or else of the class's nearest ancestor that has a YAML."""
    from rltrain.algorithms.lookup import find_algorithm  # it brings torch

    algorithm = find_algorithm(kind)
    shipped = [base.__name__ for base in algorithm.__mro__ if base.__module__.startswith("rltrain.")]
    stems = [stem for base in shipped for stem in (base.lower(), re.sub("(?=[A-Z])", "_", base).lower())]
    files = [stem for stem in stems if (CONF / "algo" / f"{stem}.yaml").is_file()]
    if not files:
        return {}
    is_variant = name in shipped_names("algo") and files[0] in shipped_ancestry(name)
    layers = [_read(f"algo/{each}") for each in reversed(shipped_ancestry(name if is_variant else files[0]))]
    fields = get_type_hints(algorithm)["settings"].model_fields
    required = [key for key, field in fields.items() if field.is_required()]
    return {key: value for layer in layers for key, value in layer.items() if key in required}


@cache
def _read(name: str) -> dict[str, Any]:
    return {key: value for key, value in read_yaml(CONF / f"{name}.yaml")[0].items() if key != "defaults"}
