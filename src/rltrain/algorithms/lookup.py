"""Finds the class that `algo.kind` names, and gives it the extensions that its keys switch on."""

import importlib
import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, get_type_hints

import pydantic

import rltrain.algorithms
from rltrain.algorithms.base import Algorithm, Context
from rltrain.algorithms.extensions.constraints import ConstraintKeys, Lagrangian, with_constraints
from rltrain.algorithms.settings import LATER_KEYS, AlgorithmSettings, Demonstrations, ExtensionKeys
from rltrain.errors import InputError, suggest
from rltrain.schema import Text, Whole, key
from rltrain.state.attribute_reads import reads_attribute
from rltrain.system.imports import import_object

_LIBRARIES = ("rltrain.", "pydantic.", "torch.", "builtins")


class _Extension(NamedTuple):
    module: str  # in algorithms/extensions/
    keys: str  # the name of its settings class
    feature: str  # the name of its class, which is built from the algorithm
    joins: str | None  # the list of `Extensions` that it is added to, unless it attaches itself
    applied_by: str | None  # the method of the algorithm that applies it, if a user's subclass could skip that
    description: str  # of the key that switches it on
    values: Any = pydantic.StrictBool  # the type of that key. Every value but false and null switches it on


# The key `algo.NAME` adds each of these to an algorithm.
EXTENSIONS = {
    "gail": _Extension(
        "gail",
        "GAILKeys",
        "GAILReward",
        "reward_transforms",
        "learning_reward",
        "Learn from GAIL's reward for resembling algo.demonstrations, in place of the env's. "
        "It adds the keys of algo=gail.",
    ),
    "sil": _Extension(
        "self_imitation",
        "SILKeys",
        "SelfImitation",
        "extra_updates",
        "update",
        "Add self-imitation updates to an on-policy actor-critic. It adds the keys of algo=sil.",
    ),
    "teacher": _Extension(
        "teacher",
        "TeacherKeys",
        "add_teacher",
        None,
        None,
        "A policy to learn from, and then to pass: RUN, RUN@best, RUN@STEP or module:name. It adds the keys teacher_*.",
        Text | None,
    ),
    "demonstrations": _Extension(
        "demonstrations",
        "DemonstrationKeys",
        "replay_dataset",
        None,
        None,
        "A local Minari id, a path, an .npz file or a list of them. A share of every batch is drawn from it. "
        "It adds the key demonstration_share.",
        Demonstrations,
    ),
    "bonus": _Extension(
        "bonus",
        "BonusKeys",
        "NoveltyBonus",
        "reward_transforms",
        "learning_reward",
        "With rnd, a bonus for rarely seen observations is added to the reward. It adds the keys bonus_*.",
        Literal["rnd", False] | None,
    ),
    "augment": _Extension(
        "augment",
        "AugmentKeys",
        "Augmentation",
        "batch_transforms",
        None,
        "Augments each minibatch. shift moves images by a few pixels, and your own module:function gives symmetric "
        "copies of observations and actions. It adds the keys shift_pixels and mirror_coef.",
        pydantic.StrictStr | Literal[False] | None,
    ),
    "critic_warmup": _Extension(
        "fine_tuning",
        "CriticWarmupKeys",
        "CriticWarmup",
        "extra_updates",
        "update",
        "With init_from, only the critic learns for this many env steps. The actor's rate rises over as many again.",
        Whole | None,
    ),
    "anchor": _Extension(
        "fine_tuning",
        "AnchorKeys",
        "Anchor",
        "loss_terms",
        None,
        "With init_from, actions stay within a growing distance of the first actor's. It adds the keys anchor_radius*.",
    ),
}


def find_algorithm(kind: object) -> type[Algorithm]:
    if isinstance(kind, str) and ":" in kind:
        own_class = import_object(kind)
        if not (isinstance(own_class, type) and issubclass(own_class, Algorithm)):
            raise InputError(f"algo.kind={kind} is not an algorithm. Subclass one from rltrain.algorithms.")
        return own_class
    module = rltrain.algorithms.module_of(str(kind))
    if module is None:
        kinds = [name.lower() for name in rltrain.algorithms.__all__ if not name.endswith(("Settings", "Policy"))]
        raise InputError(f"unknown algo.kind {kind}. {suggest(str(kind), kinds)} Name your own as module:Class.")
    for name, member in vars(module).items():
        if name.lower() == kind and isinstance(member, type):
            return member
    raise InputError(f"algo.kind={kind} needs a class named {str(kind).upper()} in {module.__name__}.")


def construct(settings: AlgorithmSettings, context: Context) -> Algorithm:
    """Build the algorithm of these settings, with its extensions."""
    algorithm = find_algorithm(settings.kind)(settings, context)
    for switch in settings.switched_on:
        extension = EXTENSIONS[switch]
        feature = _member(extension, extension.feature)(algorithm)
        if extension.joins:
            getattr(algorithm.extensions, extension.joins).append(feature)
        if extension.applied_by:
            algorithm.extensions.awaited[extension.applied_by] = f"algo.{switch}"
    if isinstance(settings, ConstraintKeys):  # last, so that costs are taken from whatever the reward has become
        algorithm.extensions.reward_transforms.append(Lagrangian(algorithm))
        algorithm.extensions.awaited["learning_reward"] = "constraints"
    return algorithm


def settings_class(values: Mapping[str, Any]) -> type[AlgorithmSettings]:
    """Return the schema of these `algo.*` values: their class's own, plus the keys of each extension that they name."""
    schema = _own_schema(find_algorithm(values.get("kind")))
    for switch in EXTENSIONS:
        if switch in values and switch not in schema.model_fields:
            schema = _extended(schema, switch, values[switch] not in (None, False))
    return schema


def parse_settings(values: Mapping[str, Any], constraints: Mapping[str, float] = {}) -> AlgorithmSettings:
    schema = settings_class(values)
    if constraints:
        schema = with_constraints(schema, tuple(constraints.items()))
    try:
        return schema.parse(values, "algo")
    except InputError as error:
        raise InputError(f"{error}{_advice_on_keys(values, schema)}") from None


def extension_keys(switch: str) -> type[ExtensionKeys]:
    return _member(EXTENSIONS[switch], EXTENSIONS[switch].keys)


def possible_extensions(schema: type[AlgorithmSettings]) -> dict[str, str]:
    """Return the keys that would add an extension to an algorithm with this schema, each with its description."""
    return {
        switch: extension.description
        for switch, extension in EXTENSIONS.items()
        if not issubclass(schema, extension_keys(switch)) and not extension_keys(switch).why_not_for(schema)
    }


def _own_schema(algorithm: type[Algorithm]) -> type[AlgorithmSettings]:
    schema = get_type_hints(algorithm)["settings"]
    if not (isinstance(schema, type) and issubclass(schema, AlgorithmSettings)):
        raise InputError(f"{algorithm.__name__}.settings should be annotated with a subclass of its base's settings.")
    return _with_own_keys(schema, algorithm)  # type: ignore[arg-type]


@cache
def _with_own_keys(schema: type[AlgorithmSettings], algorithm: type[Algorithm]) -> type[AlgorithmSettings]:
    """Mark the keys that the user's code implements. One that it declares but never reads only has a new default."""
    bases = [base for base in (*schema.__mro__, *algorithm.__mro__) if not base.__module__.startswith(_LIBRARIES)]
    declared = {name for base in bases if issubclass(schema, base) for name in inspect.get_annotations(base)}
    if not (own := tuple(name for name in LATER_KEYS if name in declared and reads_attribute(bases, name))):
        return schema
    marked = pydantic.create_model(schema.__name__, __base__=schema, __module__=schema.__module__)
    marked.own_keys = own
    return marked


def _member(extension: _Extension, name: str) -> Any:
    return getattr(importlib.import_module(f"rltrain.algorithms.extensions.{extension.module}"), name)


@cache
def _extended(schema: type[AlgorithmSettings], switch: str, is_on: bool) -> type[AlgorithmSettings]:
    """While the switch is off, the extension's keys are still accepted, so that a sweep can compare on with off."""
    keys = extension_keys(switch)
    if issubclass(schema, keys):
        raise InputError(f"this algorithm has {switch} already. Leave out algo.{switch}.")
    if reason := keys.why_not_for(schema):
        raise InputError(f"algo.{switch} {reason}. Leave it out, or choose another algo.")
    fields: dict[str, Any] = {switch: (EXTENSIONS[switch].values, key(..., EXTENSIONS[switch].description))}
    if not is_on:
        for name, (default, description, _) in keys.declarations().items():
            fields[name] = (keys.model_fields[name].rebuild_annotation(), key(default, description, needs=switch))
    bases: Any = (keys, schema) if is_on else schema
    extended = pydantic.create_model(schema.__name__, __base__=bases, __module__=schema.__module__, **fields)
    extended.switched_on = (*schema.switched_on, switch) if is_on else schema.switched_on
    return extended


def _advice_on_keys(values: Mapping[str, Any], schema: type[AlgorithmSettings]) -> str:
    """Explain an unknown key to the author of a class that has no settings class of its own."""
    algorithm = find_algorithm(values["kind"])
    base = next(parent for parent in algorithm.__mro__ if parent.__module__.startswith("rltrain."))
    keys = schema.model_fields.keys()
    if base is not algorithm and values.keys() - keys and keys == _own_schema(base).model_fields.keys():
        return f" Put a key of your own in a settings class, and give {algorithm.__name__} `settings: MySettings`."
    return ""
