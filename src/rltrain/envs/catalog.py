"""Resolves the name in `env=NAME` to an env id, and to the name and family by which presets are found."""

import importlib
import importlib.util
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import gymnasium as gym

from rltrain.errors import InputError, suggest
from rltrain.system.imports import import_extra

log = logging.getLogger("rltrain")

_FAMILY_OF_PACKAGE = {
    "gymnasium.envs.mujoco": "mujoco",
    "gymnasium.envs.classic_control": "classic_control",
    "gymnasium.envs.box2d": "box2d",
    "gymnasium.envs.toy_text": "toy_text",
    "ale_py": "atari",
    "lbforaging": "foraging",
    "minatar": "minatar",
    "minigrid": "minigrid",
}
# A seeded reset is known to restore the whole state of the envs in these packages.
BUNDLED_PACKAGES = ("gymnasium.envs.", "ale_py.", "mpe2.")
CLASSIC_GAMES = "classic/"  # how the ids of PettingZoo's board and card games begin
# An unseeded reset of this game deals from the system's entropy, so each of its resets gets a seed.
HANABI = "classic/hanabi"
# `env=Pong` and `env=ALE/Pong-v5` have the same id, and differ only in this argument.
STICKINESS = "repeat_action_probability"


@dataclass(frozen=True)
class Entry:
    id: str
    name: str  # the same for every spelling and version: presets are found by it
    family: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)

    def identity(self) -> dict[str, Any]:
        """Return the config keys that choosing this env sets, with their values."""
        sticky = {f"env.kwargs.{STICKINESS}": self.kwargs.get(STICKINESS)}
        return {"env.id": self.id} | (sticky if self.family == "atari" else {})


@cache
def prepare_simulators() -> None:
    """Register the Atari envs, and turn off the start-up messages of ALE and pygame."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def quieten_mujoco() -> None:
    """Send MuJoCo's warnings to the log. By default it prints them, and writes MUJOCO_LOG.TXT in the working folder."""
    import mujoco

    def log_warning(text: str) -> None:
        if "deprecated" not in text.lower():
            log.debug("MuJoCo: %s", text)

    mujoco.set_mju_user_warning(log_warning)


def find(name: str) -> Entry:
    """Resolve a Gymnasium id (the version is optional), a PettingZoo id, or `module:Name`.

    Only `module:Name` is case-sensitive. The user's module is not imported here.
    """
    if ":" in name:
        module, _, attribute = name.partition(":")
        if module.startswith("mpe2."):
            return Entry(name, re.sub(r"^mpe2\.|_v\d+$", "", module), "mpe")
        return Entry(name, _without_version(attribute), "minigrid" if module == "minigrid" else None)
    prepare_simulators()
    lower = name.lower()
    if lower.startswith("foraging-"):
        import_extra("lbforaging", "multiagent")
    if lower.startswith(("minigrid-", "babyai-")):
        import_extra("minigrid", "minigrid")
    if lower.startswith("minatar/") and not any(spec.namespace == "MinAtar" for spec in gym.registry.values()):
        import_extra("minatar.gym", "minatar").register_envs()
    if spec := _find_spec_in_any_case(name):
        entry_point = spec.entry_point if isinstance(spec.entry_point, str) else ""
        family = next((family for start, family in _FAMILY_OF_PACKAGE.items() if entry_point.startswith(start)), None)
        if family == "minatar":  # its games have the same names as Atari's
            return Entry(spec.id, f"MinAtar-{spec.name}", family)
        return Entry(spec.id, spec.name.removesuffix("NoFrameskip") if family == "atari" else spec.name, family)
    if lower.startswith("simple"):
        return _find_particle_env(name)
    zoo_id = _find_pettingzoo_id(name)
    return Entry(zoo_id, _without_version(zoo_id.rpartition("/")[2]), "pettingzoo")


def find_choice(name: str) -> Entry:
    """Resolve `env=NAME`. A bare Atari game has no sticky actions, which is the setting of most published scores."""
    prepare_simulators()
    spec = None if "-v" in name.lower() else _find_spec_in_any_case(f"ALE/{name}")
    # An exact match with a registered env takes precedence over a game whose name differs in case.
    if spec and (spec.name == name or not find_spec(name)):
        return Entry(spec.id, spec.name, "atari", {STICKINESS: 0.0})
    return find(name)


def find_spec(name: str) -> gym.envs.registration.EnvSpec | None:
    if name in gym.registry:
        return gym.registry[name]
    versions = [spec for key, spec in gym.registry.items() if _without_version(key) == name]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def _find_spec_in_any_case(name: str) -> gym.envs.registration.EnvSpec | None:
    spellings = (spelling for key in gym.registry for spelling in (key, _without_version(key)))
    return find_spec(name) or find_spec(next((known for known in spellings if known.lower() == name.lower()), name))


def default_stack(entry: Entry, family: str | None, kwargs: Mapping[Any, Any]) -> str | None:
    """Return the name of the wrapper stack that `wrappers=auto` selects. There may be no stack of that name."""
    spec = find_spec(entry.id)
    if family == "atari" and kwargs.get("obs_type", spec and spec.kwargs.get("obs_type")) == "ram":
        return "atari_ram"
    return family


def games() -> list[str]:
    prepare_simulators()
    return sorted({spec.name for spec in gym.registry.values() if spec.namespace == "ALE"})


def _without_version(name: str) -> str:
    return re.sub(r"[-_]v\d+$", "", name)


def _find_particle_env(name: str) -> Entry:
    folder = import_extra("mpe2", "multiagent").__path__[0]
    modules = sorted(file.removesuffix(".py") for file in os.listdir(folder) if re.fullmatch(r"\w+_v\d+\.py", file))
    if matches := [module for module in modules if name.lower() in (module, _without_version(module))]:
        return find(f"mpe2.{matches[-1]}:parallel_env")
    raise InputError(f"unknown env {name}. {suggest(name, map(_without_version, modules))}")


def _find_pettingzoo_id(name: str) -> str:
    known = list(gym.registry) if re.search(r"-v\d+$", name) else [*map(_without_version, gym.registry), *games()]
    if importlib.util.find_spec("pettingzoo"):
        zoo = importlib.import_module("pettingzoo")
        ids = sorted(zoo.aec_registry) + sorted(zoo.parallel_registry)
        for key in reversed(ids):
            if name.lower() in (key, _without_version(key), _without_version(key).rpartition("/")[2]):
                return str(key)
        known += map(_without_version, ids)
    elif re.fullmatch(r"[a-z]+/[a-z_]+(-v\d+)?", name.lower()):
        import_extra("pettingzoo", "games" if name.lower().startswith(CLASSIC_GAMES) else "multiagent")
    raise InputError(f"unknown env {name}. {suggest(name, known)} Name your own env as module:Class.")
