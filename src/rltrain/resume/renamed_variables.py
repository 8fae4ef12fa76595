"""Lets a resume read an argument from another environment variable than before."""

import os
from contextlib import suppress
from typing import Any

from rltrain.config.keys import ABSENT
from rltrain.errors import InputError
from rltrain.resume.variable_changes import checksum_of
from rltrain.runs.folder import RunFolder
from rltrain.trust.approvals import private_key
from rltrain.trust.secrets import MARK, SHORTEST_MASKED, is_interpolation, leaves, revealed, variables_in


def replaced_secrets(found: dict[str, tuple[Any, Any]]) -> dict[str, str]:
    """Return the value that takes the place of each interpolation, given the new and old values of changed keys."""
    replaced: dict[str, str] = {}
    for key, (new, old) in found.items():
        if new is ABSENT or len(list(leaves(new))) != len(list(leaves(old))):
            continue
        for now, before in zip(leaves(new), leaves(old)):
            if is_interpolation(before):
                renamed = _renamed_variables(now, before)
                replaced |= {f"{MARK}{name}}}": value for name, value in renamed.items()}
                replaced[before] = str(revealed(now, key))
    return replaced


def stand_ins(found: dict[str, tuple[Any, Any]], folder: RunFolder) -> dict[str, Any]:
    """Return the new value of each changed key whose old value reads a variable that is no longer set.

    It stands in for the old value. A value that is too short to be masked in the saved state has to be the same one.
    """
    checksums = folder.read_summary().get("variables", {})
    values = {}
    for key, (new, old) in found.items():
        with suppress(InputError):
            revealed(old, key)  # an unset variable may have a default
            continue
        values[key] = new
        for name in (name for name in variables_in(old) if name not in os.environ):
            value = _renamed_variables(new, old).get(name, str(revealed(new, key)))
            is_same = checksums.get(f"${name}") in (checksum_of(name, value, salt) for salt in (b"", private_key()))
            if len(value) < SHORTEST_MASKED and not is_same:
                raise InputError(
                    f"{key} was {old}, and the saved state may hold what was built from that value. "
                    f"Export {name} for this one resume, so that rltrain can replace it."
                )
    return values


def _renamed_variables(new: Any, old: Any) -> dict[str, str]:
    """Return the value of the variable that `new` has gained, by the name of the one that it has lost."""
    lost = [name for name in variables_in(old) if name not in variables_in(new)]
    gained = [name for name in variables_in(new) if name not in variables_in(old) and name in os.environ]
    return {lost[0]: os.environ[gained[0]]} if len(lost) == len(gained) == 1 else {}
