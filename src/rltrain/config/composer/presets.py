"""Finds a run's preset along its algorithm's ancestry, which is the chain of YAML files that it builds on."""

import re

from rltrain.config.composer.hydra_internals import IConfigRepository
from rltrain.config.composer.sources import CONF, shipped_names
from rltrain.config.yaml_files import read_yaml
from rltrain.envs.catalog import Entry
from rltrain.envs.given import PREFIX
from rltrain.errors import InputError, suggest

COMMON_ANCESTOR = "_algorithm"


def find_preset(
    asked: str, ancestry: list[str], env_name: str | None, family: str | None, repository: IConfigRepository
) -> str:
    """Return the preset's path under conf/preset. `ancestry` begins with the algorithm itself.

    `auto` tries the env's name and then its family for each algorithm in turn, so that an algorithm's own preset
    for a family comes before its parent's for one env. The general defaults come last.
    """
    algo = ancestry[0]
    owner, _, name = asked.rpartition("/")
    owner = owner if owner in ancestry else owner.lower()
    if owner and owner not in ancestry:
        raise InputError(f"preset {asked} is not for {algo}. Use one of {algo}'s, or preset=none.")
    ancestry = ancestry[ancestry.index(owner) :] if owner else ancestry
    names = [env_name, family] if asked == "auto" else [name]
    candidates = [f"{ancestor}/{stem}" for ancestor in ancestry for stem in names if stem]
    general = [f"{ancestor}/default" for ancestor in (*ancestry, COMMON_ANCESTOR)]
    candidates += general if asked in ("auto", "none") else [asked]
    for candidate in filter(stays_in_folder, candidates):
        if repository.config_exists(f"preset/{candidate}"):
            return candidate
        if asked != "auto" and (respelled := _in_any_case(candidate, repository)):
            return respelled
    groups = [group for group in ("preset", *(f"preset/{name}" for name in ancestry)) if repository.group_exists(group)]
    known = [option for group in groups for option in repository.get_group_options(group)]
    raise InputError(f"{algo} has no preset {asked}. {suggest(asked, list(dict.fromkeys(known)))}")


def stays_in_folder(name: str) -> bool:
    """Return whether a name is safe to use in a path. An env, a family or an algorithm may be named by any text."""
    return ".." not in name.split("/")


def _in_any_case(preset: str, repository: IConfigRepository) -> str | None:
    owner, slash, name = preset.rpartition("/")
    group = f"preset{slash}{owner}"
    options = repository.get_group_options(group) if repository.group_exists(group) else []
    return next((f"{owner}{slash}{option}" for option in options if option.lower() == name.lower()), None)


def is_namesake(env: Entry, ancestry: list[str]) -> bool:
    """Return whether a user's env only shares its name with a shipped preset, which would not know its units.

    A registered id, such as FetchReach-v4, is the env that its preset was tuned on. So is one that Python hands over.
    """
    is_known = env.family or re.search(r"-v\d+$", env.id) or (env.id.startswith(PREFIX) and env.name[:1].isupper())
    return not is_known and any(env.name in shipped_names(f"preset/{algo}") for algo in ancestry)


def shipped_ancestry(algo: str) -> list[str]:
    """Return the names of the algorithm, its parent, and so on."""
    parents = read_yaml(CONF / "algo" / f"{algo}.yaml")[0].get("defaults", [])
    return [algo, *(name for parent in parents if parent != "_self_" for name in shipped_ancestry(parent))]


def shipped_presets(algo: str) -> list[str]:
    return sorted({name for ancestor in shipped_ancestry(algo) for name in shipped_names(f"preset/{ancestor}")})
