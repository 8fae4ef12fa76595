"""Decides what remains of a file's algorithm, env, network and wrappers when the command line chooses that group.

The user's own code stays wherever it fits the choice. Otherwise the user is told that it is left out.
"""

from typing import Any

from hydra.plugins.config_source import ConfigResult

from rltrain.config.composer.hydra_internals import IConfigRepository
from rltrain.config.composer.sources import SHIPPED, NamedSource
from rltrain.config.keys import merged
from rltrain.config.omega import from_omega, to_omega

# The keys that make up each group's choice, beginning with the one that can name the user's code.
_CHOICE_KEYS = {
    "algo": ("kind", "name"),
    "env": ("id", "name", "family"),
    "network": ("encoder", "name", "memory"),
}


class CommandedChoices:
    """The command line's group choices. It is shown each file in order: first the groups', then the experiments."""

    def __init__(self, choices: dict[str, Any]) -> None:
        self.choices = {group: name for group, name in choices.items() if group in (*_CHOICE_KEYS, "wrappers")}
        self.values: dict[str, Any] = {}  # what the chosen files set
        self.users_wrappers: set[str] = set()  # a later file may give only their arguments
        self.notices: list[str] = []

    def read_choice(self, path: str, file: ConfigResult) -> None:
        if path.partition("/")[0] in self.choices:
            self.values = merged(self.values, from_omega(file.config))

    def prevail_over(self, file: ConfigResult, repository: IConfigRepository) -> None:
        """Remove from the file whatever would undo a choice, as `env: {id: ...}` would undo `env=Hopper`."""
        if not self.choices:
            return
        values = from_omega(file.config)
        for entry in file.defaults_list or []:
            group, name = getattr(entry, "group", "").lstrip("/"), str(getattr(entry, "value", ""))
            if group not in self.choices or name == self.choices[group]:
                continue
            if group == "network" and ":" in name:
                values = merged({"network": {"encoder": name}}, values)
            elif ":" in name or _is_users_file(group, name, repository):
                self._note_replacement(file, group, name)
        for group in self.choices:
            if isinstance(section := values.get(group), dict):
                if group == "wrappers":
                    self._settle_wrappers(file, section)
                else:
                    self._settle(file, group, section)
                if not section:  # an empty section would count as set by the user
                    del values[group]
        file.config = to_omega(values)

    def _settle(self, file: ConfigResult, group: str, section: dict[str, Any]) -> None:
        key, *others = _CHOICE_KEYS[group]
        in_file = section.get(key)
        chosen = self.values.get(group) or {}
        if group == "env" and in_file in (None, chosen.get(key)):  # its name and family then label the chosen env
            return
        for other in others:
            section.pop(other, None)
        is_users_code = ":" in str(in_file)
        if group == "algo" and is_users_code and ":" not in str(chosen.get(key)):
            return  # the class is compared with the algorithm once it can be imported
        if group == "network" and key not in chosen and (is_users_code or "memory" in chosen):
            return
        section.pop(key, None)
        if is_users_code and in_file != chosen.get(key):
            self._note_replacement(file, group, str(in_file))
            if group == "network":
                section.pop("kwargs", None)

    def _settle_wrappers(self, file: ConfigResult, stack: dict[str, Any]) -> None:
        """Keep only the user's own wrappers, which go around the chosen stack. With `wrappers=none`, keep none."""
        for name, entry in list(stack.items()):
            target = entry.get("_target_") if isinstance(entry, dict) else None
            if (target or name in self.users_wrappers) and self.choices["wrappers"] not in (None, "none"):
                self.users_wrappers.add(name)
                continue
            del stack[name]
            if target:
                self._note_replacement(file, "wrappers", target)

    def _note_replacement(self, file: ConfigResult, group: str, dropped: str) -> None:
        choice = self.choices[group] or "none"
        self.notices.append(f"{group}={choice} replaces {dropped}, which {file.path} gives.")


def _is_users_file(group: str, name: str, repository: IConfigRepository) -> bool:
    sources = [source for source in repository.get_sources() if source.is_config(f"{group}/{name}")]
    if sources and isinstance(sources[0], NamedSource):
        return sources[0].has_file(f"{group}/{name}")
    return bool(sources) and sources[0].provider != SHIPPED
