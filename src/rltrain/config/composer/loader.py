"""Extends Hydra's config loader with presets, env families, the keys' defaults and rltrain's error messages.

Later layers win: the defaults, the groups, the preset, the user's own YAML, the command line.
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

from rltrain.config.composer import defaults_tree, hydra_job, hydra_keys, key_overrides
from rltrain.config.composer.group_choices import CommandedChoices
from rltrain.config.composer.hydra_internals import (
    CachingConfigRepository,
    ConfigLoaderImpl,
    IConfigRepository,
    create_config_search_path,
)
from rltrain.config.composer.job_request import AUTOMATIC_ENTRY, KIND_ENTRY, TYPED_ENTRY
from rltrain.config.composer.key_overrides import keys_set_by, sets_key, sets_params
from rltrain.config.composer.presets import find_preset, is_namesake, stays_in_folder
from rltrain.config.composer.sources import BASE_GROUP, CONF, GROUPS, SHIPPED, NamedSource, Repository, shipped_names
from rltrain.config.defaults import add_algorithm_defaults
from rltrain.config.keys import flatten
from rltrain.config.omega import escaped, from_omega
from rltrain.config.overrides import first_of_sweep, parse, quote, with_secrets_by_name
from rltrain.envs import catalog
from rltrain.errors import InputError, suggest
from rltrain.system.imports import install_hint

log = logging.getLogger("rltrain")

PRIMARY = "train"
# The key that records the choice of each group.
_IDENTITY = {
    "algo": "algo.name",
    "env": "env.id",
    "network": "network.name",
    "wrappers": "wrappers",
    "preset": "preset",
}
_ENV_LABELS = ("id", "name", "family")
_NO_LOGGING = {"version": 1, "root": None, "disable_existing_loggers": False}


@dataclass
class _Composition:
    """What the loader has found out so far about the config that it is composing."""

    choices: CommandedChoices
    chosen_groups: set[str] = field(default_factory=set)  # chosen on the command line or in the user's files
    explicit_keys: dict[str, str | None] = field(default_factory=dict)  # each with the user's file that set it, if any
    algorithm_keys: set[str] = field(default_factory=set)  # a user's algorithm sets these over its ancestors' presets
    hydra_keys: set[str] = field(default_factory=set)  # Hydra's own keys that the user's files set
    family_stack: str | None = None  # the stack that wrappers=auto stands for
    algorithm_files: list[str] = field(default_factory=list)  # the shipped ones, such as _on_policy and ppo
    yaml_kind: str | None = None  # the algo.kind in the last shipped file
    config_name: str = PRIMARY
    hydra_overrides: list[str] = field(default_factory=list)  # the overrides that Hydra itself was given


class Loader(ConfigLoaderImpl):
    repository: Repository

    def __init__(
        self, config_path: str | None = None, config_dir: str | None = None, given: dict[str, Any] | None = None
    ) -> None:
        """`given` is a config from Python, which the override `+experiment/python=config` merges in."""
        search_path = create_config_search_path(None)
        for provider, folder in (("main", config_path), (SHIPPED, CONF), ("command-line", config_dir)):
            if folder is not None:
                if not Path(folder).is_dir():
                    raise InputError(f"the config folder {folder} does not exist.")
                search_path.prepend(provider, f"file://{Path(folder).resolve()}", SearchPathQuery(provider="schema"))
        super().__init__(search_path)
        self.repository = Repository(search_path, given)
        self.state = _Composition(CommandedChoices({}))
        self.warned: set[str] = set()  # a sweep composes many times, and gives each warning once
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
        """Compose a run's config. For a sweep, compose that of its first job, with `hydra.mode` set to MULTIRUN."""
        with self._plain_errors(), defaults_tree.interpolating_only_where_asked():
            parsed = [with_secrets_by_name(override) for override in parse(overrides, self)]
            if run_mode == RunMode.MULTIRUN:
                parsed += parse(["hydra.mode=MULTIRUN"])
            cfg = self._compose_first_job(config_name or PRIMARY, parsed)
            swept = [override.input_line for override in parsed if override.is_sweep_override()]
            if swept and cfg.hydra.mode != RunMode.MULTIRUN:
                raise InputError(f"{swept[0]} gives several values. Add -m to sweep, or write a list as [a,b].")
            if run_mode == RunMode.MULTIRUN and (params := key_overrides.params_as_overrides(cfg, parsed, self)):
                parsed = params + parsed
                cfg = self._compose_first_job(config_name or PRIMARY, parsed)
            cfg.hydra.overrides.task = [override.input_line for override in parsed if not override.is_hydra_override()]
            cfg.hydra.overrides.hydra = [override.input_line for override in parsed if override.is_hydra_override()]
            cfg.hydra.job.config_name = config_name
            if run_mode == RunMode.MULTIRUN:  # a launcher may store this config, and each job copies them again
                for name in cfg.hydra.job.env_copy:
                    with open_dict(cfg.hydra.job.env_set):
                        cfg.hydra.job.env_set.pop(name, None)
        return cfg

    def load_job(self, config_name: str | None, overrides: list[str], run_mode: RunMode = RunMode.RUN) -> DictConfig:
        """Compose a single run, or a sweep's first job, with its number and its folder filled in."""
        cfg = self.load_configuration(config_name, overrides, run_mode)
        hydra_job.number_job(cfg, 0, list(map(first_of_sweep, parse(from_omega(cfg.hydra.overrides.task), self))))
        return cfg

    def compute_defaults_list(self, config_name: str | None, overrides: list[str], run_mode: RunMode) -> Any:
        """List, for `--info`, the files that a run is composed of, including its preset."""
        self.load_configuration(config_name, overrides, run_mode)
        return super().compute_defaults_list(self.state.config_name, self.state.hydra_overrides, RunMode.RUN)

    def _compose_first_job(self, config_name: str, overrides: list[Override]) -> DictConfig:
        for override in overrides:
            hydra_keys.check_override(override)
        self._extend_search_path(config_name, overrides)  # first, since `glob` lists the folders that this adds
        overrides = parse(list(map(first_of_sweep, overrides)))
        cfg = self._compose(config_name, overrides)
        on_command_line = {key for key in keys_set_by(overrides) if key == "run_dir" or key.startswith("hydra")}
        unchecked = "run_dir", hydra_job.LAUNCHED_KEY
        keys = {key for key in self.state.hydra_keys | on_command_line if not key.startswith(unchecked)}
        hydra_keys.check_keys(cfg.hydra, keys)
        if cfg.hydra.mode != RunMode.MULTIRUN:
            hydra_keys.check_single_run(cfg.hydra, on_command_line)
        if "hydra.job.name" not in keys:
            cfg.hydra.job.name = "rltrain"
        in_files = {key for key, file in self.state.explicit_keys.items() if file}
        hydra_job.choose_folder(cfg, self.state.hydra_keys | in_files, on_command_line)
        if hydra_job.was_launched(cfg.hydra):
            hydra_job.prepare_launched_job(cfg.hydra)
        cfg.hydra.job.chdir = False
        cfg.hydra.output_subdir = None
        cfg.hydra.job_logging = cfg.hydra.hydra_logging = _NO_LOGGING
        return cfg

    def _extend_search_path(self, config_name: str, overrides: list[Override]) -> None:
        """Add `hydra.searchpath` and the groups beside each experiment to the sources that names are looked up in."""
        self.repository.initialize_sources(self.config_search_path)
        if not self.repository.config_exists(config_name):
            raise InputError(f"no config file named {config_name} was found. Give its folder with --config-dir.")
        lines = [override.input_line or "" for override in overrides if override.key_or_group == "hydra.searchpath"]
        paths = parse([line.lstrip("+") for line in lines[-1:]])
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            super()._process_config_searchpath(config_name, paths, self.repository)  # type: ignore[arg-type]
        for source in self.repository.get_sources():
            if source.provider.startswith("hydra.searchpath") and not source.available():
                raise InputError(f"hydra.searchpath has {source.path}, which does not exist.")
        for override in parse([first_of_sweep(each) for each in overrides if each.key_or_group == "experiment"]):
            names = override.value()
            for name in names if isinstance(names, list) else [names]:
                if not self._has_file(f"experiment/{name}"):
                    self.repository.add_groups_beside(str(name))

    def _compose(self, config_name: str, overrides: list[Override]) -> DictConfig:
        """Let Hydra compose the files, and then add the defaults and apply the overrides of single keys."""
        commanded = {override.key_or_group: override.value() for override in overrides}
        self.state = _Composition(CommandedChoices(commanded))
        config_name, lines = self._overrides_for_hydra(config_name, overrides)
        # The preset depends on the algorithm and the env, so a first pass composes only the files that can name those.
        repository = CachingConfigRepository(self.repository)
        tree, preset_in_files = defaults_tree.build(config_name, parse(lines), repository)
        parts = [part for part in tree.defaults if defaults_tree.may_choose_preset(part.config_path or "", repository)]
        draft = self._compose_config_from_defaults_list(parts, repository)

        env = {key: commanded.get(f"env.{key}", OmegaConf.select(draft, f"env.{key}")) for key in _ENV_LABELS}
        entry = catalog.find(str(env["id"]))
        name: Any = env["name"] or entry.name
        family: Any = env["family"] or entry.family
        self.state.family_stack = catalog.default_stack(entry, family, key_overrides.env_kwargs(draft, overrides))
        asked = str(commanded.get("preset", preset_in_files) or "none")
        asked = asked.lower() if asked.lower() in shipped_names("preset") else asked
        algo = str(OmegaConf.select(draft, "algo.name"))
        files = [part.config_path or "" for part in reversed(tree.defaults)]
        ancestry = [algo, *(path.removeprefix("algo/") for path in files if path.startswith("algo/"))]
        is_other_env = not env["name"] and is_namesake(entry, ancestry)
        preset = find_preset(asked, ancestry, None if is_other_env else name, family, repository)
        if algo not in shipped_names("algo") and not preset.startswith(f"{algo}/"):
            keys = self.state.explicit_keys
            self.state.algorithm_keys = {key.split(".")[1] for key in keys if key.startswith("algo.")}
        self.state.chosen_groups |= commanded.keys() & GROUPS
        if "preset" in tree.overrides.known_choices:
            lines.append(f"preset={preset}")

        self.state.choices = CommandedChoices(commanded)
        cfg = self._compose_files(config_name, lines)
        for override in filter(sets_params, overrides):
            key_overrides.set_params(cfg, override)
        key_overrides.set_keys(cfg, overrides, self.add_algorithm_defaults)
        with open_dict(cfg):
            # The preset is named for this algorithm, even an ancestor's, so that moving its file changes no run.
            cfg.preset = asked if asked == "none" else re.sub("^[^/]*/", lambda _: f"{algo}/", preset)
            cfg.env.update(id=entry.id, name=name, family=family)
        if "env" in self.state.chosen_groups:
            self.state.explicit_keys = dict.fromkeys(entry.identity()) | self.state.explicit_keys
        wrappers = tree.overrides.known_choices.get("wrappers")
        self._record_choices(cfg, overrides, {"preset": asked, "wrappers": wrappers})
        return cfg

    def _overrides_for_hydra(self, config_name: str, overrides: list[Override]) -> tuple[str, list[str]]:
        """Return the primary config's name, and the overrides that Hydra applies itself, except for the preset."""
        lines = [self._spell_for_hydra(each) for each in overrides if not (sets_key(each) or sets_params(each))]
        primary = self.repository.load_config(config_name)
        assert primary is not None
        if primary.provider != SHIPPED and defaults_tree.stands_alone(primary):
            # Such a file, as a run's config.yaml is, goes on top of the defaults and under any experiment.
            config_name = PRIMARY
            lines.insert(0, f"+{BASE_GROUP}={NamedSource.encode(primary.path)}")
        if any(getattr(entry, "group", None) == "experiment" for entry in primary.defaults_list or []):
            lines = [re.sub(r"^\+experiment=", "experiment=", line) for line in lines]  # it has a place for one
        return config_name, [line for line in lines if not line.startswith("preset=")]

    def _compose_files(self, config_name: str, lines: list[str]) -> DictConfig:
        self.state.config_name = config_name
        self.state.hydra_overrides = lines
        try:
            cfg = super().load_configuration(config_name, lines, RunMode.RUN)
        except KeyError as error:
            raise InputError(f"hydra.job.env_copy names {error.args[0]}, which is not set.") from None
        for notice in self.state.choices.notices:
            if notice not in self.warned:
                self.warned.add(notice)
                log.warning("%s", notice)
        return cfg

    def add_algorithm_defaults(self, values: dict[str, Any], is_needed: bool) -> None:
        """Add the algorithm's defaults if they are needed now. Otherwise `job_values` adds them, and imports torch."""
        if is_needed:
            add_algorithm_defaults(values, self.state.yaml_kind)

    def _record_choices(self, cfg: DictConfig, overrides: list[Override], options: dict[str, Any]) -> None:
        """Write what the user chose and set into `hydra.runtime.choices`, where a launcher's job finds it too."""
        identities = [_IDENTITY[group] for group in self.state.chosen_groups & set(_IDENTITY)]
        on_command_line = keys_set_by([override for override in overrides if sets_key(override)])
        explicit_keys = dict.fromkeys(identities) | self.state.explicit_keys | dict.fromkeys(on_command_line)
        choices = cfg.hydra.runtime.choices
        with open_dict(cfg.hydra):
            for group in ("env", "network", "experiment"):
                if isinstance(option := choices.get(group), str) and option.startswith("_"):
                    name = NamedSource.decode(option)
                    choices[group] = escaped(Path(name).stem if group == "experiment" else name)
            choices[TYPED_ENTRY] = [[key, explicit_keys[key]] for key in sorted(explicit_keys)]
            choices[AUTOMATIC_ENTRY] = [group for group, option in options.items() if option == "auto"]
            choices[KIND_ENTRY] = self.state.yaml_kind

    def _parse_overrides_and_create_caching_repo(
        self, config_name: str | None, overrides: list[str]
    ) -> tuple[list[Override], CachingConfigRepository]:
        """Use the caching parser, and skip the search path, which has been extended already."""
        return parse(overrides), CachingConfigRepository(self.repository)

    def _spell_for_hydra(self, override: Override) -> str:
        key = override.key_or_group
        line = override.input_line or ""
        if key.startswith("hydra.job.env_set."):
            return f"++{line.lstrip('+')}"
        if override.is_delete() or override.package or key not in (*GROUPS, "experiment"):
            return line
        if key == "experiment" and isinstance(names := override.value(), list):
            return f"+experiment=[{','.join(quote(self._option(key, str(name))) for name in names)}]"
        if isinstance(override.value(), list):
            return line
        name = "none" if override.value() is None else str(override.value())
        if key == "algo" and ":" in name:
            raise InputError(f"algo= chooses a YAML. For your class, start from its base's: algo=ppo algo.kind={name}")
        if key == "algo" and not self._has_file(f"algo/{name}") and self._has_file(f"algo/{name.lower()}"):
            name = name.lower()
        if key in ("env", "network", "experiment"):
            name = self._option(key, name)
        prefix = "+" if key == "experiment" else ""
        return f"{prefix}{key}={name if key == 'preset' else quote(name)}"

    def _option(self, group: str, name: str) -> str:
        return name if self._has_file(f"{group}/{name}") else NamedSource.encode(name)

    def _has_file(self, config_path: str) -> bool:
        sources = self.repository.get_sources()
        return any(source.is_config(config_path) for source in sources if not isinstance(source, NamedSource))

    def _load_single_config(self, default: ResultDefault, repo: IConfigRepository) -> ConfigResult:
        path = default.config_path or ""
        family_stack = f"wrappers/{self.state.family_stack}"
        if path == "wrappers/auto" and stays_in_folder(family_stack) and repo.config_exists(family_stack):
            default = copy.copy(default)
            default.config_path = family_stack
        result = copy.copy(super()._load_single_config(default, repo))
        if result.provider not in ("hydra", SHIPPED):
            self.state.hydra_keys |= hydra_keys.keys_in(from_omega(result.config))
        if path.startswith("hydra/"):
            return result
        if (cached := repo.load_config(path)) and result.config is cached.config:  # merging would change it
            result.config = copy.deepcopy(result.config)
        self.state.choices.read_choice(path, result)
        if result.provider != SHIPPED:
            if path.startswith(("experiment/", "preset/")):
                self.state.choices.prevail_over(result, repo)
            keys = [key for key in flatten(from_omega(result.config)) if not key.startswith(("hydra", "defaults"))]
            self.state.explicit_keys |= dict.fromkeys(keys, result.path)
            self.state.chosen_groups |= {
                getattr(entry, "group", "").lstrip("/") for entry in result.defaults_list or []
            }
        elif path.startswith("algo/"):
            self.state.algorithm_files.append(path.removeprefix("algo/"))
            self.state.yaml_kind = OmegaConf.select(result.config, "algo.kind", default=self.state.yaml_kind)
        elif path.startswith("preset/") and isinstance(result.config, DictConfig):
            # Choosing a group replaces the preset's values for it: a preset's widths were tuned for its own network.
            for group in self.state.chosen_groups & {"network", "wrappers"}:
                result.config.pop(group, None)
            for key in self.state.algorithm_keys:
                result.config.get("algo", {}).pop(key, None)
        return result

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            name = NamedSource.decode(name)
            hint = suggest(name, self.repository.get_group_options(group))
            if group == "hydra/sweeper":
                hint = hydra_keys.OTHER_SWEEPERS
            elif group == "experiment":
                hint = "Give the YAML file's path, or a name in ./experiment, ./conf/experiment or --config-dir."
            elif group == "hydra/launcher" and name.startswith("submitit"):
                hint = f"It is part of the slurm extra. {install_hint('slurm')}"
            raise InputError(f"unknown {group or 'config'} {name}. {hint}") from None
        except (HydraException, OmegaConfBaseException) as error:
            causes = [str(cause).strip().replace(":\n", ": ", 1) for cause in (error, error.__cause__) if cause]
            detail = [cause.splitlines()[0] for cause in causes if cause]
            raise InputError(": ".join(detail)) from None
