"""Lists what stored settings would make rltrain do, beyond calling what it ships and registered envs."""

import os
import re
from collections.abc import Iterator, Sequence
from glob import glob
from pathlib import Path
from typing import Any

import gymnasium as gym

from rltrain.config.keys import merged
from rltrain.config.settings import RunSettings
from rltrain.envs.given import PREFIX
from rltrain.system.approvals import Action
from rltrain.system.imports import ENV_PACKAGES
from rltrain.system.secrets import variables_in

# These ids have a module, but only name an env of one of rltrain's extras.
_SHIPPED_IDS = re.compile(r"mpe2\.simple\w*:(parallel_env|env|raw_env)|(ale_py|minigrid|lbforaging):[\w/-]+-v\d+")
# Text that can be neither a path nor the name of a function.
_WORDS = re.compile(r"[\w +-]*|[-+]?\d*\.\d+(e[-+]?\d+)?")


def actions_to_train(settings: RunSettings) -> list[Action]:
    return [*actions_to_evaluate(settings), *_entries("callbacks", settings.callbacks)]


def actions_to_evaluate(settings: RunSettings) -> list[Action]:
    env = settings.env
    network = settings.network
    actions = [
        *_env(env.id, env.kwargs),
        *_env(env.id, merged(env.kwargs, settings.eval.kwargs)),
        *_entries("wrappers", settings.wrappers),
    ]
    if network.is_custom:
        actions.append(_call("network", network.encoder, network.kwargs))
    elif names := variables_in(network.kwargs):
        actions.append(Action(f"read the variable {', '.join(names)}", ["variables", names]))
    if settings.has_own_algorithm:  # its numbers change as they are settled, and can name nothing
        texts = {key: value for key, value in settings.algo.items() if key not in ("kind", "name") and _texts(value)}
        own = {key: value for key, value in texts.items() if value != "auto"}
        actions.append(_call("algo.kind", settings.algo["kind"], own))
    return actions


def links_out_of(folder: Path, patterns: Sequence[str]) -> list[Action]:
    """List the links that would lead a write out of the folder, among the paths that match these `patterns`."""
    root = folder.resolve()
    links = [name for pattern in patterns for name in glob(pattern, root_dir=root) if (root / name).is_symlink()]
    targets = {name: os.path.realpath(root / name) for name in links}
    return [
        Action(f"write to {target} through its link {name}", ["link", name, target])
        for name, target in targets.items()
        if not Path(target).is_relative_to(root)
    ]


def is_plain(values: Any) -> bool:
    """Whether all the text in it, keys included, is mere words."""
    return all(_WORDS.fullmatch(text) and text != "_target_" for text in _texts(values))


def _texts(values: Any) -> list[str]:
    if isinstance(values, dict | list | tuple):
        parts = [*values, *values.values()] if isinstance(values, dict) else values
        return [text for part in parts for text in _texts(part)]
    return [str(values)] if isinstance(values, str | bytes) else []


def _env(env_id: str, kwargs: dict[str, Any]) -> Iterator[Action]:
    if env_id.startswith(PREFIX):  # the caller gives the env itself
        unsafe = kwargs
    elif ":" in env_id and not _SHIPPED_IDS.fullmatch(env_id):
        yield _call("env", env_id, kwargs)
        return
    elif _is_foreign(env_id):  # there, even one word may be a module or a file
        unsafe = {key: value for key, value in kwargs.items() if _texts(value) or key == "_target_"}
    else:
        unsafe = {key: value for key, value in kwargs.items() if not is_plain({key: value})}
    if unsafe:
        yield Action(f"give {env_id} {_shown(unsafe)}", ["env", env_id, kwargs])


def _is_foreign(env_id: str) -> bool:
    """Whether the caller's script registered it. An extra's envs may not be in the registry yet."""
    pattern = re.compile(rf"{re.escape(env_id)}(-v\d+)?")
    specs = [spec for key, spec in gym.registry.items() if pattern.fullmatch(key)]
    return any(re.split("[.:]", str(spec.entry_point))[0] not in ENV_PACKAGES for spec in specs)


def _entries(section: str, entries: dict[str, Any]) -> Iterator[Action]:
    for name, options in entries.items():
        if "_target_" in options:
            arguments = {key: value for key, value in options.items() if key != "_target_"}
            yield _call(f"{section}.{name}", str(options["_target_"]), arguments)


def _call(key: str, target: str, arguments: dict[str, Any]) -> Action:
    module = target.rpartition(":" if ":" in target else ".")[0]
    description = f"call {target} as its {key}" + (f" with {_shown(arguments)}" if arguments else "")
    return Action(description, [key.partition(".")[0], target, arguments], module)


def _shown(arguments: dict[str, Any]) -> str:
    text = " ".join(f"{key}={value}" for key, value in arguments.items())
    if len(text) <= 300:
        return text
    names = variables_in(arguments)
    return f"{text:.300}..." + (f" (which reads {', '.join(names)})" if names else "")
