"""The sources that Hydra reads configs from: folders of YAML, and names that need no file, such as an env's id."""

import copy
import os
import re
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource

from rltrain.config.composer.hydra_internals import ConfigRepository, FileConfigSource
from rltrain.config.keys import map_tree
from rltrain.config.omega import escaped, to_omega
from rltrain.config.trust import actions_to_repeat, additions_to
from rltrain.config.yaml_files import read_yaml
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.runs.migrations.upgrade import check_version, upgrade_experiment
from rltrain.trust.approvals import require_approval

GROUPS = ("algo", "env", "network", "wrappers", "preset", "search")
SHIPPED = "rltrain"
# A config from Python is composed as if it were this file.
GIVEN_GROUP = "experiment/python"
GIVEN_NAME = "config"
# A primary config with no defaults list is composed as an option of this group, named by its path.
BASE_GROUP = "experiment/base"
# The groups whose files are also found in ./GROUP and ./conf/GROUP.
_LOCAL_GROUPS = ("experiment", "algo", "env", "network", "wrappers", "search")
_SECTIONS = ("algo", "env", "network", "eval", "checkpoint", "log", "search", "callbacks", "hydra")

_PACKAGE = Path(__file__).parents[2]
# An editable install also leaves a copy in site-packages, which goes stale: look beside this file.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def shipped_names(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("*.yaml") if not path.stem.startswith("_"))


def _stored_run(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """Upgrade a run's config.yaml so that it repeats that run, and escape its text, which holds no interpolations."""
    version = values.pop("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path}: format_version should be a whole number, as rltrain wrote it.")
    check_version(version, path)
    values = upgrade_experiment(values, version, path)
    require_approval(actions_to_repeat(values) + additions_to(values), path)  # it may be someone else's
    return escaped(values)


def _drop_empty_headings(values: dict[str, Any], is_global: bool) -> None:
    """Remove each heading with nothing under it, such as `kwargs:`. YAML reads it as null, but it means no change."""
    holders = [values.get(name) for name in ("env", "eval", "network")] if is_global else [values]
    headings = [(holder, "kwargs") for holder in holders] + [(values, name) for name in _SECTIONS if is_global]
    if is_global and isinstance(hydra := values.get("hydra"), dict):
        headings += [(hydra, name) for name in ("run", "sweep", "sweeper", "launcher", "job", "callbacks")]
    for holder, name in headings:
        if isinstance(holder, dict) and name in holder and holder[name] is None:
            del holder[name]
    for name in _SECTIONS:
        if is_global and values.get(name) == {}:
            del values[name]


def _choose_groups(values: dict[str, Any], is_stored_run: bool) -> None:
    """Let an experiment say `algo: sac` or `algo: {name: sac}`, which Hydra spells `override /algo: sac`."""
    choices = {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str)}
    for group, definition in (("algo", "kind"), ("network", "encoder")):
        name = values[group].get("name") if isinstance(values.get(group), dict) else None
        # A name is only a label where the file also says what it labels.
        if isinstance(name, str) and (name in shipped_names(group) or definition not in values[group]):
            choices[group] = name
    if is_stored_run:
        choices |= {"wrappers": "none", "preset": "plain"}
    if choices:
        values["defaults"] = [*values.get("defaults", []), *({f"override /{key}": choices[key]} for key in choices)]


def _as_experiment(values: dict[str, Any]) -> None:
    """Rewrite a primary config as an experiment. Its groups get absolute paths, and its search path is used up."""
    if isinstance(values.get("hydra"), dict):
        values["hydra"].pop("searchpath", None)
    for index, entry in enumerate(values.get("defaults", [])):
        if isinstance(entry, dict):
            values["defaults"][index] = {re.sub(r"^override +/?", "override /", key): entry[key] for key in entry}


def _load_file(source: ConfigSource, path: Path, config_path: str) -> ConfigResult:
    values, text = read_yaml(path)
    folder = RunFolder(path.parent)
    lacks_version = path == folder.config_file and "format_version" not in values
    if lacks_version and ("status" in folder.read_summary() or any(folder.checkpoints.glob("step_*.safetensors"))):
        raise InputError(f"{path} is in a run's folder, but has no format_version. Read it, and use a copy.")
    return _load(source, values, text, path, config_path)


def _load(source: ConfigSource, values: dict[str, Any], text: str, path: Path, config_path: str) -> ConfigResult:
    try:
        header = source._get_header_dict(text)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if config_path.startswith("experiment/") and not values:
        raise InputError(f"{path} sets nothing.")
    if is_stored_run := "format_version" in values:
        values = _stored_run(values, path)
        header["package"] = "_global_"  # its keys have been checked for what they mean there
    if config_path.startswith(("experiment/", "preset/")):
        header["package"] = header["package"] or "_global_"
        _choose_groups(values, is_stored_run)
    if config_path.startswith(f"{BASE_GROUP}/_"):
        _as_experiment(values)
    if not isinstance(values.get("hydra") or {}, dict):
        raise InputError(f"{path}: hydra should be a heading, with keys such as mode under it.")
    _drop_empty_headings(values, header["package"] == "_global_" or "/" not in config_path)
    try:
        return ConfigResult(provider=source.provider, path=str(path), config=to_omega(values), header=header)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _with_live_hydra_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Unescape the `${` in Hydra's own keys. Text from Python is escaped, but those keys need interpolations."""
    values = copy.deepcopy(given)
    if "hydra" in values:
        values["hydra"] = map_tree(
            values["hydra"], lambda text: text.replace("\\${", "${") if isinstance(text, str) else text
        )
    return values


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
    """The source that is tried last. It finds any env by its id, a user's network by `module:Class`, an experiment
    by its path, a group's YAML in the working folder, and a config from Python.

    The loader writes such a name in hex after `_`, because Hydra reads `/`, `.` and `@` in a choice as syntax.
    """

    given: dict[str, Any] | None = None

    @staticmethod
    def encode(name: str) -> str:
        return name if re.fullmatch(r"[\w-]+", name, re.ASCII) and name[0] != "_" else f"_{name.encode().hex()}"

    @staticmethod
    def decode(name: str) -> str:
        return bytes.fromhex(name[1:]).decode() if re.fullmatch(r"_([0-9a-f]{2})+", name) else name

    def _parts(self, config_path: str) -> tuple[str, str]:
        group, _, name = config_path.replace(f"{BASE_GROUP}/_", "experiment/_").partition("/")
        return group, self.decode(name)

    def _file(self, group: str, name: str) -> Path | None:
        if group not in _LOCAL_GROUPS or not name:
            return None
        anywhere = [Path(name).expanduser()] if group == "experiment" else []
        return _first_file(Path(group, name), Path("conf", group, name), *anywhere)

    def has_file(self, config_path: str) -> bool:
        return self._file(*self._parts(config_path)) is not None

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", *_LOCAL_GROUPS, GIVEN_GROUP, BASE_GROUP)

    def is_config(self, config_path: str) -> bool:
        group, name = self._parts(config_path)
        if self.given and config_path == f"{GIVEN_GROUP}/{GIVEN_NAME}":
            return True
        if self._file(group, name):
            return True
        return bool(name) and (group == "env" or (group == "network" and ":" in name))

    def load_config(self, config_path: str) -> ConfigResult:
        group, name = self._parts(config_path)
        if self.given and config_path == f"{GIVEN_GROUP}/{GIVEN_NAME}":
            return _load(self, _with_live_hydra_keys(self.given), "", Path(GIVEN_NAME), config_path)
        if path := self._file(group, name):
            return _load_file(self, path, config_path)
        values: dict[str, Any] = {"name": name, "encoder": name}
        if group == "env":
            from rltrain.envs.catalog import find_choice

            entry = find_choice(name)
            values = {"id": entry.id, "kwargs": entry.kwargs}
        return ConfigResult(provider=SHIPPED, path=name, config=to_omega(values), header={"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path not in _LOCAL_GROUPS or results_filter == ObjectType.GROUP:
            return []
        files = [file for folder in (Path(config_path), Path("conf", config_path)) for file in folder.glob("[!_.]*")]
        return sorted({file.stem for file in files if file.suffix in (".yaml", ".yml")})


class Repository(ConfigRepository):
    # Parsing is most of a composition, and a sweep makes one for each job. Users' files are read every time.
    installed: ClassVar[dict[tuple[str, str], ConfigResult | None]] = {}

    def __init__(self, config_search_path: ConfigSearchPath, given: dict[str, Any] | None = None) -> None:
        self.given = given
        super().__init__(config_search_path)

    def __deepcopy__(self, memo: Any) -> "Repository":
        """Make a shallow copy, since Hydra copies the repository only to replace its list of sources."""
        return copy.copy(self)

    def load_config(self, config_path: str) -> ConfigResult | None:
        source = next((source for source in self.sources if source.is_config(config_path)), None)
        providers = ("hydra", "schema") if config_path.startswith("hydra/") else (SHIPPED,)
        if source is None or source.provider not in providers:
            return super().load_config(config_path)
        key = source.provider, config_path
        if key not in self.installed:
            self.installed[key] = super().load_config(config_path)
        return self.installed[key]

    def add_groups_beside(self, experiment: str) -> None:
        """For DIR/experiment/NAME.yaml, add DIR as `--config-dir DIR` would, unless the file is a run's config."""
        *folders, named, schemas = self.sources
        assert isinstance(named, NamedSource)
        if (file := named._file("experiment", experiment)) and file != RunFolder(file.parent).config_file:
            roots = [folder.parent for folder in Path(os.path.abspath(file)).parents[:2] if folder.name == "experiment"]
            beside = [FolderSource("experiment's folder", f"file://{root}") for root in roots[:1]]
            self.sources = [*folders, *beside, named, schemas]

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        *sources, schemas = self.sources
        folders = [FolderSource(old.provider, old.path) if old.scheme() == "file" else old for old in sources]
        named = NamedSource("working folder", ".")
        named.given = self.given
        self.sources = [*folders, named, schemas]
