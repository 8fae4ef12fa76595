"""Where Hydra finds YAML: folders, read as people save their files, and names that need no file."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from rltrain.config.hydra_internals import ConfigRepository, FileConfigSource, get_yaml_loader
from rltrain.errors import InputError
from rltrain.runs.migrations import Stored, check_version, upgrade

GROUPS = ("algo", "env", "network", "wrappers", "preset", "search")
SHIPPED = "rltrain"
MAX_FILE_BYTES = 2**20
MAX_VALUES = 20_000
MAX_DEPTH = 32

_PACKAGE = Path(__file__).parents[1]
# An editable install also leaves a copy in site-packages, which goes stale: look beside this file.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def shipped_names(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml") if not path.stem.startswith("_"))


def read_yaml(path: Path) -> tuple[dict[str, Any], str]:
    """A file's mapping and its text, whatever editor saved it."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than 1 MB, the limit for a config file.")
    data = path.read_bytes()
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            text = data.decode("utf-16")
        else:
            text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from None
    text = re.sub(r"(?m)^[ \t\xa0]+", lambda indent: indent[0].replace("\xa0", " ").expandtabs(4), text)
    try:
        values = yaml.load(text, get_yaml_loader())
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{path}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}.") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} should hold `key: value` lines, with a space after each colon.")
    _check_size(values, path)
    return values or {}, text


def _check_size(values: Any, path: Path) -> None:
    """A few YAML aliases can stand for billions of values."""
    pending = [(values, 0)]
    count = 0
    while pending:
        value, depth = pending.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"{path} is too large: the limits are {MAX_VALUES:,} values and {MAX_DEPTH} levels.")
        if isinstance(value, dict | list):
            pending += [(part, depth + 1) for part in (value.values() if isinstance(value, dict) else value)]


def _upgrade_if_stored(values: dict[str, Any], path: Path) -> bool:
    """Whether it is a run's own config.yaml, which repeats that run whichever release wrote it."""
    if (version := values.pop("format_version", None)) is None:
        return False
    if not isinstance(version, int):
        raise InputError(f"{path}: format_version should be a whole number, as rltrain wrote it.")
    check_version(version, path)
    upgrade(Stored(values), version)
    return True


def _choose_groups(values: dict[str, Any], is_stored_run: bool) -> None:
    """Let an experiment say `algo: sac` or `algo: {name: sac}`, which Hydra spells `override /algo: sac`."""
    choices = {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str)}
    for group, definition in (("algo", "kind"), ("network", "encoder")):
        name = values[group].get("name") if isinstance(values.get(group), dict) else None
        # A name is only a label where the file also says what it labels.
        if isinstance(name, str) and (name in shipped_names(group) or definition not in values[group]):
            choices[group] = name
    if is_stored_run:
        choices |= {"wrappers": "none", "preset": "none"}
    if choices:
        values["defaults"] = [*values.get("defaults", []), *({f"override /{key}": choices[key]} for key in choices)]


def _load_file(source: ConfigSource, path: Path, config_path: str) -> ConfigResult:
    values, text = read_yaml(path)
    try:
        header = source._get_header_dict(text)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if config_path.startswith("experiment/") and not values:
        raise InputError(f"{path} sets nothing.")
    if config_path.startswith(("experiment/", "preset/")):
        header["package"] = header["package"] or "_global_"
        _choose_groups(values, _upgrade_if_stored(values, path))
    return ConfigResult(provider=source.provider, path=str(path), config=OmegaConf.create(values), header=header)


def _first_file(*stems: Path) -> Path | None:
    files = [Path(f"{stem}{suffix}") for stem in stems for suffix in (".yaml", ".yml")]
    files += [stem for stem in stems if stem.suffix.lower() in (".yaml", ".yml")]
    return next((file for file in files if file.is_file()), None)


class FolderSource(FileConfigSource):
    def is_config(self, config_path: str) -> bool:
        return _first_file(Path(self.path, config_path)) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = _first_file(Path(self.path, config_path))
        assert path is not None
        return _load_file(self, path, config_path)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [name for name in super().list(config_path, results_filter) if not name.startswith("_")]


class NamedSource(FolderSource):
    """The last resort: any env by its id, a user's network by `module:Class`, and an experiment by its path.

    The loader writes such a name in hex after `_`, because Hydra reads `/`, `.` and `@` in a choice as syntax.
    """

    @staticmethod
    def encode(name: str) -> str:
        return name if re.fullmatch(r"[\w-]+", name, re.ASCII) and name[0] != "_" else f"_{name.encode().hex()}"

    @staticmethod
    def decode(name: str) -> str:
        return bytes.fromhex(name[1:]).decode() if re.fullmatch(r"_([0-9a-f]{2})+", name) else name

    def _parts(self, config_path: str) -> tuple[str, str]:
        group, _, name = config_path.partition("/")
        return group, self.decode(name)

    def _experiment(self, name: str) -> Path | None:
        return _first_file(Path("experiment", name), Path("conf", "experiment", name), Path(name).expanduser())

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "experiment")

    def is_config(self, config_path: str) -> bool:
        group, name = self._parts(config_path)
        if group == "experiment":
            return self._experiment(name) is not None
        return bool(name) and (group == "env" or (group == "network" and ":" in name))

    def load_config(self, config_path: str) -> ConfigResult:
        group, name = self._parts(config_path)
        if group == "experiment" and (path := self._experiment(name)):
            return _load_file(self, path, config_path)
        values: dict[str, Any] = {"name": name, "encoder": name}
        if group == "env":
            from rltrain.envs.catalog import find_choice

            entry = find_choice(name)
            values = {"id": entry.id, "kwargs": entry.kwargs}
        return ConfigResult(provider=SHIPPED, path=name, config=OmegaConf.create(values), header={"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []


class Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        *sources, schemas = self.sources
        folders = [FolderSource(each.provider, each.path) if each.scheme() == "file" else each for each in sources]
        self.sources = [*folders, NamedSource("working folder", "."), schemas]
