"""Lists what stored settings would make rltrain do, beyond calling what it ships and registered envs."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from glob import glob
from pathlib import Path
from typing import Any, get_args

import gymnasium as gym

from rltrain.config.keys import merged
from rltrain.config.settings import RunSettings
from rltrain.config.variables import ordinary_values
from rltrain.envs.given import PREFIX
from rltrain.networks.settings import ENCODERS
from rltrain.system.imports import ENV_PACKAGES
from rltrain.trust.approvals import Action
from rltrain.trust.secrets import is_interpolation, variables_in

# These ids have a module, but only name an env of one of rltrain's extras.
_SHIPPED_IDS = re.compile(r"mpe2\.simple\w*:(parallel_env|env|raw_env)|(ale_py|minigrid|lbforaging):[\w/-]+-v\d+")
_WORDS = re.compile(r"[\w +-]*|[-+]?\d*\.\d+(e[-+]?\d+)?")


def actions_to_train(settings: RunSettings) -> list[Action]:
    return _actions(settings.model_dump())


def actions_to_evaluate(settings: RunSettings) -> list[Action]:
    for_training: Any = {"callbacks": True, "algo": {"teacher", "augment"}}
    for_training |= {"env": {"opponents"}, "eval": {"baselines", "opponents"}}
    actions = _actions(settings.model_dump(exclude=for_training))
    return [action for action in actions if action.details[0] != "optimizer"]  # only training builds it


def actions_to_repeat(values: dict[str, Any]) -> list[Action]:
    """List the actions of a run's config that is used as an experiment. It may have been edited, and be invalid.

    Numbers are left out of the arguments, so that an approval still holds after the user edits them.
    """
    actions = []
    for action in _actions(values):
        *names, arguments = action.details
        texts = {key: value for key, value in arguments.items() if _texts(value)}
        actions.append(action._replace(details=[*names, texts]))
    return actions


def additions_to(values: dict[str, Any]) -> list[Action]:
    """List what a run's config has beyond what rltrain writes there, if that could name code, a file or a variable."""
    additions = {key: values[key] for key in ("defaults", "hydra") if values.get(key)}
    for group, definition in (("algo", "kind"), ("network", "encoder"), ("env", ""), ("search", "")):
        choice = values.get(group)
        if isinstance(choice, dict):
            choice = choice.get("name") if definition and definition not in choice else None
        if choice is not None and not re.fullmatch(r"[A-Za-z][\w-]*", str(choice)):
            additions[group] = choice
    if space := _section(values, "search").get("space"):
        additions["search.space"] = space
    if re.search(r"^[/~]|\.\.", str(values.get("run_dir"))):
        additions["run_dir"] = values["run_dir"]
    actions = [Action(f"set {_shown({key: value})}", ["config", key, value]) for key, value in additions.items()]
    texts = filter(is_interpolation, ordinary_values(values))
    return actions + [Action(f"read {text:.300}", ["config", text]) for text in texts]


def _section(values: Any, *path: str) -> dict[Any, Any]:
    for name in path:
        values = values[name] if isinstance(values.get(name), dict) else {}
    return values


def _actions(values: dict[str, Any]) -> list[Action]:
    """List the actions that a config implies. The last of each action's details is its arguments."""
    env_id = str(_section(values, "env").get("id", "its env"))
    env_kwargs, eval_kwargs, network_kwargs = (_section(values, name, "kwargs") for name in ("env", "eval", "network"))
    actions = [*_env(env_id, env_kwargs), *_env(env_id, merged(env_kwargs, eval_kwargs))]
    evaluation = _section(values, "eval")
    if not is_plain(options := evaluation.get("options")):
        actions.append(
            Action(f"reset {env_id} with {_shown({'options': options})}", ["env", env_id, {"options": options}])
        )
    actions += _policies("eval.baselines", evaluation.get("baselines"))
    for section in ("env", "eval"):
        actions += _policies(f"{section}.opponents", _section(values, section).get("opponents"))
    actions += _entries("wrappers", _section(values, "wrappers"))
    if (encoder := str(_section(values, "network").get("encoder", "auto"))) not in ENCODERS:
        actions.append(_call("network", encoder, network_kwargs))
    elif names := variables_in(network_kwargs):
        actions.append(Action(f"read the variable {', '.join(names)}", ["variables", network_kwargs]))
    algo = _section(values, "algo")
    actions += _policies("algo.teacher", algo.get("teacher"))
    if ":" in (kind := str(algo.get("kind"))):  # only text can name code, and numbers change as a run starts
        texts = {key: value for key, value in algo.items() if key not in ("kind", "name", "teacher") and _texts(value)}
        arguments = {
            key: value for key, value in texts.items() if value not in ("auto", *_shipped_choices().get(key, ()))
        }
        actions.append(_call("algo.kind", kind, arguments))
    if ":" in (optimizer := str(algo.get("optimizer"))):
        actions.append(_call("optimizer", optimizer, _section(algo, "optimizer_kwargs")))
    if ":" in (augment := str(algo.get("augment"))):
        actions.append(_call("algo.augment", augment, {}))
    return [*actions, *_entries("callbacks", _section(values, "callbacks"))]


@cache
def _shipped_choices() -> dict[str, list[str]]:
    """Return the words that the shipped algorithms choose among, by key."""
    from rltrain import algorithms  # this imports torch, as the user's algorithm will anyway

    def words(annotation: Any) -> list[str]:
        parts = get_args(annotation)
        return [annotation] if isinstance(annotation, str) else [word for part in parts for word in words(part)]

    choices: dict[str, list[str]] = {}
    for schema in (getattr(algorithms, name) for name in algorithms.__all__ if name.endswith("Settings")):
        for key, field in schema.model_fields.items():
            choices.setdefault(key, []).extend(words(field.annotation))
    return choices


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
    """Return whether all the text, keys included, is plain words that can name neither a path nor a function."""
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
    elif _is_registered_by_caller(env_id):  # such an env may take even one word for a module or a file
        unsafe = {key: value for key, value in kwargs.items() if _texts(value) or key == "_target_"}
    else:
        unsafe = {key: value for key, value in kwargs.items() if not is_plain({key: value})}
    if unsafe:
        yield Action(f"give {env_id} {_shown(unsafe)}", ["env", env_id, kwargs])


def _is_registered_by_caller(env_id: str) -> bool:
    """Return whether the caller's script registered the env. An extra's envs may not be in the registry yet."""
    pattern = re.compile(rf"{re.escape(env_id)}(-v\d+)?")
    specs = [spec for key, spec in gym.registry.items() if pattern.fullmatch(key)]
    return any(re.split("[.:]", str(spec.entry_point))[0] not in ENV_PACKAGES for spec in specs)


def _policies(key: str, policies: Any) -> list[Action]:
    """List the calls of scripted policies. A policy that is a run needs its own approvals when it is opened."""
    return [_call(key, text, {}) for text in _texts(policies) if ":" in text and not text.startswith(PREFIX)]


def _entries(section: str, entries: dict[str, Any]) -> Iterator[Action]:
    for name, options in entries.items():
        if isinstance(options, dict) and "_target_" in options:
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
