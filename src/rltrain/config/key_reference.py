"""Each config key with its default and its meaning, which is the comment beside it in the YAML."""

import re
from pathlib import Path
from typing import NamedTuple

from rltrain.config.composer.sources import CONF, shipped_names
from rltrain.config.yaml_files import read_yaml
from rltrain.errors import InputError, suggest

_LINE = re.compile(r"(?P<indent> *)(?P<name>\w+):(?P<default>.*?)(?: # (?P<meaning>.*))?")
_ALGORITHM_FOLDERS = (CONF / "algo", Path("algo"), Path("conf", "algo"))


class Key(NamedTuple):
    default: str
    meaning: str


def keys_in(path: Path, prefix: str = "") -> dict[str, Key]:
    """Those that this file itself gives a value, to a depth of two."""
    keys = {}
    section = ""
    for line in read_yaml(path)[1].splitlines():
        if not (found := _LINE.fullmatch(line)) or found["name"] == "defaults":
            continue
        name = f"{section}.{found['name']}" if found["indent"] else found["name"]
        section = section if found["indent"] else name
        if default := found["default"].strip():
            keys[prefix + name] = Key(default, found["meaning"] or "")
    return keys


def algorithm_file(name: str) -> Path:
    for folder in _ALGORITHM_FOLDERS:
        for suffix in (".yaml", ".yml"):
            if (path := folder / f"{name}{suffix}").is_file():
                return path
    raise InputError(f"unknown algo {name}. {suggest(name, shipped_names('algo'))}")


def algorithm_title(name: str) -> str:
    """Its file's first line, where that is a comment."""
    line = read_yaml(algorithm_file(name))[1].partition("\n")[0]
    return line.removeprefix("# ") if line.startswith("#") else name


def algorithm_parents(name: str) -> list[str]:
    defaults = read_yaml(algorithm_file(name))[0].get("defaults", [])
    return [each for each in defaults if isinstance(each, str) and each not in ("_self_", name)]


def algorithm_keys(name: str) -> dict[str, Key]:
    """With those that it inherits. A key keeps its first meaning."""
    keys: dict[str, Key] = {}
    for layer in (*map(algorithm_keys, algorithm_parents(name)), keys_in(algorithm_file(name), "algo.")):
        keys |= {key: Key(own.default, keys.get(key, own).meaning) for key, own in layer.items()}
    return {key: each for key, each in keys.items() if key not in ("algo.name", "algo.kind")}
