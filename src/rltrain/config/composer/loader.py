"""Hydra's composer, taught about presets, env families and rltrain's error messages.

Later layers win: the groups, the preset, the user's own YAML, the command line.
"""

import copy
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import SearchPathQuery
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.composer.defaults_tree import (
    defaults_tree,
    interpolating_only_where_asked,
    may_choose_preset,
    stands_alone,
)
from rltrain.config.composer.group_choices import CommandedChoices
from rltrain.config.composer.hydra_internals import (
    CachingConfigRepository,
    ConfigLoaderImpl,
    IConfigRepository,
    create_config_search_path,
)
from rltrain.config.composer.hydra_job import (
    LAUNCHED_KEY,
    choose_folder,
    number_job,
    prepare_launched_job,
    was_launched,
)
from rltrain.config.composer.hydra_keys import (
    OTHER_SWEEPERS,
    check_keys,
    check_override,
    check_single_run,
    keys_in,
)
from rltrain.config.composer.job_request import AUTOMATIC_ENTRY, TYPED_ENTRY
from rltrain.config.composer.presets import find_preset, is_namesake, stays_in_folder
from rltrain.config.composer.sources import BASE_GROUP, CONF, GROUPS, SHIPPED, NamedSource, Repository, shipped_names
from rltrain.config.composer.sweeper_params import PARAMS, params_as_overrides, set_params
from rltrain.config.keys import ABSENT, assign, find, flatten, holds_arguments, lay_over
from rltrain.config.omega import escaped, from_omega, to_omega
from rltrain.config.overrides import first_of_sweep, parse, quote, with_secrets_by_name
from rltrain.config.variables import WITH_ARGUMENTS
from rltrain.envs import catalog
from rltrain.errors import InputError, suggest
from rltrain.system.imports import install_hint

log = logging.getLogger("rltrain")

PRIMARY = "train"
# The key that tells which choice a group made.
_IDENTITY = {
    "algo": "algo.name",
    "env": "env.id",
    "network": "network.name",
    "wrappers": "wrappers",
    "preset": "preset",
}
_NO_LOGGING = {"version": 1, "root": None, "disable_existing_loggers": False}


@dataclass
class _Composition:
    """What one call of `load_configuration` has found out so far."""

    commanded: dict[str, Any] = field(default_factory=dict)  # the command line's choice for each group
    chosen: set[str] = field(default_factory=set)  # those, and groups chosen in the user's files
    typed: set[str] = field(default_factory=set)
    files: dict[str, str] = field(default_factory=dict)  # which of the user's files set each key
    family: str | None = None
    own_keys: set[str] = field(default_factory=set)  # set by a user's algorithm, and kept from its ancestors' presets
    stack: str | None = None  # what wrappers=auto stands for
    hydra_keys: set[str] = field(default_factory=set)  # those of Hydra's own that files have set
    config_name: str = PRIMARY
    lines: list[str] = field(default_factory=list)  # the overrides, as Hydra was given them


class Loader(ConfigLoaderImpl):
    repository: Repository

    def __init__(
        self, config_path: str | None = None, config_dir: str | None = None, given: dict[str, Any] | None = None
    ) -> None:
        """`given` is a config from Python, which the override `+experiment/python=config` lays over the rest."""
        search_path = create_config_search_path(None)
        for provider, folder in (("main", config_path), (SHIPPED, CONF), ("command-line", config_dir)):
            if folder is not None:
                if not Path(folder).is_dir():
                    raise InputError(f"the config folder {folder} does not exist.")
                search_path.prepend(provider, f"file://{Path(folder).resolve()}", SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.repository = Repository(search_path, given)
        self.now = _Composition()
        self.choices = CommandedChoices({})
        self.said: set[str] = set()  # a sweep composes many times
        if not OmegaConf.has_resolver("hydra"):
            setup_globals()

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """A multirun's own config is that of its first job. Its `hydra.mode` tells it, however it was asked for."""
        with self._explained(), interpolating_only_where_asked():
            parsed = [with_secrets_by_name(each) for each in parse(overrides, self)]
            if run_mode == RunMode.MULTIRUN:
                parsed += parse(["hydra.mode=MULTIRUN"])
            cfg = self._compose_first_job(config_name or PRIMARY, parsed)
            is_sweep = cfg.hydra.mode == RunMode.MULTIRUN
            if not is_sweep and (swept := [each.input_line for each in parsed if each.is_sweep_override()]):
                raise InputError(f"{swept[0]} gives several values. Add -m to sweep, or write a list as [a,b].")
            if run_mode == RunMode.MULTIRUN and (params := params_as_overrides(cfg, parsed, self)):
                parsed = params + parsed
                cfg = self._compose_first_job(config_name or PRIMARY, parsed)
            task = [each for each in parsed if not each.is_hydra_override()]
            cfg.hydra.overrides.task = [each.input_line for each in task]
            cfg.hydra.overrides.hydra = [each.input_line for each in parsed if each.is_hydra_override()]
            cfg.hydra.job.config_name = config_name
            if run_mode == RunMode.MULTIRUN:  # a launcher may store this config, and each job copies them again
                for name in cfg.hydra.job.env_copy:
                    with open_dict(cfg.hydra.job.env_set):
                        cfg.hydra.job.env_set.pop(name, None)
        return cfg

    def load_job(self, config_name: str | None, overrides: list[str], run_mode: RunMode = RunMode.RUN) -> DictConfig:
        """Compose a single run, or a sweep's first job, with its number and its folder filled in."""
        cfg = self.load_configuration(config_name, overrides, run_mode)
        number_job(cfg, 0, [first_of_sweep(each) for each in parse(from_omega(cfg.hydra.overrides.task), self)])
        return cfg

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> Any:
        """For `--info`: the files that a run is really composed of, its preset among them."""
        self.load_configuration(config_name, overrides, run_mode)
        return super().compute_defaults_list(self.now.config_name, self.now.lines, RunMode.RUN)

    def _compose_first_job(self, config_name: str, overrides: list[Override]) -> DictConfig:
        for override in overrides:
            check_override(override)
        # These come first, since `glob` lists the folders that they add.
        self._extend_search_path(config_name, overrides)
        first = parse([first_of_sweep(each) for each in overrides])
        params = [each for each in first if f"{each.key_or_group}.".startswith(f"{PARAMS}.")]
        cfg = self._compose(config_name, [each for each in first if each not in params])
        for override in params:
            set_params(cfg, override)
        commanded = {key for each in first if "/" not in each.key_or_group for key in _keys_set_by(each)}
        commanded = {key for key in commanded if key == "run_dir" or key.startswith("hydra")}
        keys = {key for key in self.now.hydra_keys | commanded - {"run_dir"} if not key.startswith(LAUNCHED_KEY)}
        check_keys(cfg.hydra, keys)
        if cfg.hydra.mode != RunMode.MULTIRUN:
            check_single_run(cfg.hydra, commanded)
        if "hydra.job.name" not in keys:
            cfg.hydra.job.name = "rltrain"
        choose_folder(cfg, self.now.hydra_keys | set(self.now.files), commanded)
        if was_launched(cfg.hydra):
            prepare_launched_job(cfg.hydra)
        cfg.hydra.job.chdir = False
        cfg.hydra.output_subdir = None
        cfg.hydra.job_logging = cfg.hydra.hydra_logging = _NO_LOGGING
        return cfg

    def _extend_search_path(self, config_name: str, overrides: list[Override]) -> None:
        """Add `hydra.searchpath` and the groups beside each experiment to the sources that names are looked up in."""
        self.repository.initialize_sources(self.config_search_path)
        if not self.repository.config_exists(config_name):
            raise InputError(f"no config file named {config_name} was found. Give its folder with --config-dir.")
        given = [each.input_line or "" for each in overrides if each.key_or_group == "hydra.searchpath"]
        paths = parse([line.lstrip("+") for line in given[-1:]])
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            super()._process_config_searchpath(config_name, paths, self.repository)  # type: ignore[arg-type]
        for source in self.repository.get_sources():
            if source.provider.startswith("hydra.searchpath") and not source.available():
                raise InputError(f"hydra.searchpath has {source.path}, which does not exist.")
        for override in parse([first_of_sweep(each) for each in overrides if each.key_or_group == "experiment"]):
            for name in names if isinstance(names := override.value(), list) else [names]:
                if not self._has_file(f"experiment/{name}"):
                    self.repository.add_groups_beside(str(name))

    def _compose(self, config_name: str, overrides: list[Override]) -> DictConfig:
        self.now = _Composition({each.key_or_group: each.value() for each in overrides if each.key_or_group in GROUPS})
        self.choices = CommandedChoices(self.now.commanded)
        primary = self.repository.load_config(config_name)
        if primary and primary.provider != SHIPPED and stands_alone(primary):
            # Such a file, as a run's config.yaml is, goes on top of the defaults, and under any experiment.
            config_name = PRIMARY
            overrides = [*parse([f"+{BASE_GROUP}={NamedSource.encode(primary.path)}"]), *overrides]
        arguments = [each for each in overrides if holds_arguments(each.key_or_group)]
        lines = [self._spell_for_hydra(each) for each in overrides if not holds_arguments(each.key_or_group)]
        if primary and any(getattr(entry, "group", None) == "experiment" for entry in primary.defaults_list or []):
            lines = [re.sub(r"^\+experiment=", "experiment=", line) for line in lines]  # it has a place for one
        # Which preset applies depends on the algorithm and the env, so those are composed first, without one.
        without_preset = [line for line in lines if not line.startswith("preset=")]
        repository = CachingConfigRepository(self.repository)
        tree, files_preset = defaults_tree(config_name, parse(without_preset), repository)
        parts = [part for part in tree.defaults if may_choose_preset(part.config_path or "", repository)]
        draft = self._compose_config_from_defaults_list(parts, repository)
        given: dict[str, Any] = {each.key_or_group: each.value() for each in overrides}
        choices = tree.overrides.known_choices

        entry = catalog.find(str(given.get("env.id", OmegaConf.select(draft, "env.id"))))
        names: list[Any] = [
            given.get(f"env.{key}", OmegaConf.select(draft, f"env.{key}")) for key in ("name", "family")
        ]
        name = names[0] or entry.name
        self.now.family = names[1] or entry.family
        with open_dict(draft):
            _set_arguments(
                draft, [each for each in arguments if each.key_or_group.startswith("env.") and not each.is_delete()]
            )
        kwargs = OmegaConf.select(draft, "env.kwargs")
        self.now.stack = catalog.default_stack(entry, self.now.family, kwargs if isinstance(kwargs, DictConfig) else {})
        asked = str(given.get("preset", files_preset) or "none")
        asked = asked.lower() if asked.lower() in shipped_names("preset") else asked
        algo = str(OmegaConf.select(draft, "algo.name"))
        files = [part.config_path or "" for part in reversed(tree.defaults)]
        ancestry = [algo, *(path.removeprefix("algo/") for path in files if path.startswith("algo/"))]
        preset_name = name if names[0] or not is_namesake(entry, ancestry) else None
        preset = find_preset(asked, ancestry, preset_name, self.now.family, repository)
        if algo not in shipped_names("algo") and not preset.startswith(f"{algo}/"):
            self.now.own_keys = {key.split(".")[1] for key in self.now.typed if key.startswith("algo.")}
        self.now.chosen |= set(self.now.commanded)
        chose = {"preset": asked, "wrappers": choices.get("wrappers")}
        if "preset" in choices:
            without_preset.append(f"preset={preset}")

        self.now.config_name, self.now.lines = config_name, without_preset
        self.choices = CommandedChoices(self.now.commanded)
        try:
            cfg = super().load_configuration(config_name, without_preset, RunMode.RUN)
        except KeyError as error:
            if isinstance(error, OmegaConfBaseException):
                raise
            raise InputError(f"hydra.job.env_copy names {error.args[0]}, which is not set.") from None
        for notice in self.choices.notices:
            if notice not in self.said:
                self.said.add(notice)
                log.warning("%s", notice)
        with open_dict(cfg):
            # It is named for this algorithm wherever it is kept, so that the same command continues an older run.
            cfg.preset = asked if asked == "none" else re.sub("^[^/]*/", lambda _: f"{algo}/", preset)
            cfg.env.id = entry.id
            cfg.env.name = name
            cfg.env.family = self.now.family
            _set_arguments(cfg, arguments)
        self.now.typed |= {_IDENTITY[group] for group in self.now.chosen & set(_IDENTITY)}
        if "env" in self.now.chosen:
            self.now.typed |= set(entry.identity())
        for key, value in given.items():
            if key not in (*GROUPS, "experiment") and not key.startswith(("hydra", "experiment/")):
                self.now.typed |= set(flatten({key: value}))
                self.now.files.pop(key, None)
        with open_dict(cfg.hydra):
            for group in ("env", "network", "experiment"):
                if isinstance(option := cfg.hydra.runtime.choices.get(group), str) and option.startswith("_"):
                    written = NamedSource.decode(option)
                    cfg.hydra.runtime.choices[group] = escaped(Path(written).stem if group == "experiment" else written)
            cfg.hydra.runtime.choices[TYPED_ENTRY] = [[key, self.now.files.get(key)] for key in sorted(self.now.typed)]
            cfg.hydra.runtime.choices[AUTOMATIC_ENTRY] = [
                group for group in ("preset", "wrappers") if chose[group] == "auto"
            ]
        return cfg

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        """As Hydra's, with the parser that remembers. The search path has been extended already."""
        return parse(overrides), CachingConfigRepository(self.repository)

    def _spell_for_hydra(self, override: Override) -> str:
        key = override.key_or_group
        line = override.input_line or ""
        if key.startswith("hydra.job.env_set."):
            return f"++{line.lstrip('+')}"
        if override.is_delete() or key.startswith("hydra") or "/" in key:
            return line
        if key in ("algo.name", "network.name"):
            raise InputError(f"{key} only labels what is chosen. Write {line.lstrip('+').replace('.name', '', 1)}.")
        if key not in (*GROUPS, "experiment"):
            # The schemas judge keys, so none needs a `+`, and a mistyped one gets the nearest name.
            return f"++{line.lstrip('+')}"
        if key == "experiment" and isinstance(names := override.value(), list):
            return f"+experiment=[{','.join(quote(self._option(key, str(name))) for name in names)}]"
        if isinstance(override.value(), dict | list):
            return line
        name = "none" if override.value() is None else str(override.value())
        if key == "algo" and ":" in name:
            raise InputError(f"algo= chooses a YAML. For your class, start from its base's: algo=ppo algo.kind={name}")
        if key == "algo" and not self._has_file(f"algo/{name}") and self._has_file(f"algo/{name.lower()}"):
            name = name.lower()
        if key in ("env", "network", "experiment"):
            name = self._option(key, name)
        return f"{'+' * (key == 'experiment')}{key}={quote(name) if key != 'preset' else name}"

    def _option(self, group: str, name: str) -> str:
        return name if self._has_file(f"{group}/{name}") else NamedSource.encode(name)

    def _has_file(self, config_path: str) -> bool:
        sources = self.repository.get_sources()
        return any(each.is_config(config_path) for each in sources if not isinstance(each, NamedSource))

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        path = default.config_path or ""
        family_stack = f"wrappers/{self.now.stack}"
        if path == "wrappers/auto" and stays_in_folder(family_stack) and repo.config_exists(family_stack):
            default = copy.copy(default)
            default.config_path = family_stack
        result = copy.copy(super()._load_single_config(default, repo))
        if result.provider not in ("hydra", SHIPPED):
            self.now.hydra_keys |= keys_in(from_omega(result.config))
        if path.startswith("hydra/"):
            return result
        if (cached := repo.load_config(path)) and result.config is cached.config:  # merging would change it
            result.config = copy.deepcopy(result.config)
        self.choices.read_choice(path, result)
        if result.provider != SHIPPED:
            if path.startswith(("experiment/", "preset/")):
                self.choices.prevail_over(result, repo)
            self._note_typed(result)
        elif path.startswith("preset/") and isinstance(result.config, DictConfig):
            # A preset's widths were tuned for its own network: a group that the user chose is theirs, whole.
            for group in self.now.chosen & {"network", "wrappers"}:
                result.config.pop(group, None)
            for key in self.now.own_keys:
                result.config.get("algo", {}).pop(key, None)
        return result

    def _note_typed(self, result: ConfigResult) -> None:
        values: Any = from_omega(result.config)
        keys = {key for key in flatten(values) if not key.startswith(("hydra", "defaults"))}
        self.now.typed |= keys
        self.now.files |= dict.fromkeys(keys, result.path)
        self.now.chosen |= {getattr(each, "group", "").lstrip("/") for each in result.defaults_list or []}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            name = NamedSource.decode(name)
            hint = suggest(name, self.repository.get_group_options(group))
            if group == "hydra/sweeper":
                hint = OTHER_SWEEPERS
            elif group == "experiment":
                hint = "Give the YAML file's path, or a name in ./experiment, ./conf/experiment or --config-dir."
            elif group == "hydra/launcher" and name.startswith("submitit"):
                hint = f"It is part of the slurm extra. {install_hint('slurm')}"
            raise InputError(f"unknown {group or 'config'} {name}. {hint}") from None
        except (HydraException, OmegaConfBaseException) as error:
            causes = [str(each).strip().replace(":\n", ": ", 1) for each in (error, error.__cause__) if each]
            detail = [cause.splitlines()[0] for cause in causes if cause]
            raise InputError(": ".join(detail)) from None


def _set_arguments(cfg: DictConfig, overrides: list[Override]) -> None:
    """Hydra would take `bonus.0` for the text "0", beside the user's own key 0."""
    if not overrides:
        return
    values = {section: from_omega(cfg[section]) for section in WITH_ARGUMENTS if section in cfg}
    for override in overrides:
        key = override.key_or_group
        if not override.is_delete():
            lay_over(values, key, override.value())
        elif find(values, key) is ABSENT:
            raise InputError(f"there is no {key} to remove. `rltrain --cfg job` shows what is set.")
        elif override.value() not in (None, find(values, key)):
            raise InputError(f"{override.input_line} removes nothing, since {key} has another value.")
        else:
            assign(values, key, ABSENT)
    for section, own in values.items():
        cfg[section] = to_omega(own)


def _keys_set_by(override: Override) -> set[str]:
    return set(flatten({override.key_or_group: override.value()}))
