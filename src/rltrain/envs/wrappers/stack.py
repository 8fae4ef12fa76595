"""Checks the `wrappers` section of a config, which is called a stack, and applies it to an env."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import Field, create_model

from rltrain.envs.building.constructors import call_with_index
from rltrain.envs.wrappers import built_in
from rltrain.errors import InputError, suggest
from rltrain.schema import Count, Fraction, Positive, Schema, Text, Whole
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error

PHASES = ("train", "eval")

Stack = dict[str, dict[str, Any]]

_Frames = Annotated[Count, Field(le=10_000)]
_Noops = Annotated[Whole, Field(le=10_000)]
_Side = Annotated[Count, Field(le=4096)]


def _entry(wrapper: Any, description: str, **options: Any) -> tuple[type[Schema], Any]:
    """Return the schema of a built-in entry's options, and its wrapper. Each option is a type and a default."""
    return create_model("Options", __base__=Schema, __doc__=description, **options), wrapper


# The normalisers have no wrapper: they run on the device, and are saved with the policy.
BUILT_IN = {
    "sticky_actions": _entry(
        built_in.sticky_actions,
        "Repeats the previous action with some probability.",
        probability=(Fraction | None, None),
    ),
    "noop_start": _entry(
        built_in.NoopStart, "Begins each episode with a random number of no-ops (action 0).", max_noops=(_Noops, 30)
    ),
    "frame_skip": _entry(
        built_in.FrameSkip, "Repeats each action, and sums the rewards.", frames=(_Frames, 4), max_pool=(bool, False)
    ),
    "grey_resize": _entry(
        built_in.GreyResize,
        "Converts every image, or the one under `key`, to greyscale, and resizes it to `size` × `size`.",
        size=(_Side, 84),
        key=(Text | None, None),
    ),
    "resize": _entry(
        built_in.Resize,
        "Resizes every image, or the one under `key`, to `size` × `size`, and keeps its colours.",
        size=(_Side, 84),
        key=(Text | None, None),
    ),
    "fire_reset": _entry(built_in.FireReset, "Presses FIRE after a reset and after a lost life."),
    "life_loss": _entry(
        built_in.LifeLoss, "Ends the episode for the learner when a life is lost, without resetting the game."
    ),
    "clip_reward": _entry(built_in.clip_reward, "Clips rewards to ± `limit`.", limit=(Positive, 1.0)),
    "frame_stack": _entry(built_in.frame_stack, "Stacks the latest `frames` observations.", frames=(_Frames, 4)),
    "last_reward": _entry(
        built_in.LastReward, "Adds the previous reward to the observation, as the key `last_reward`."
    ),
    "normalize_observation": _entry(
        None,
        "Standardises observations other than images, with a scale that keeps those seen in training within ± `clip`.",
        clip=(Positive, 10.0),
    ),
    "normalize_reward": _entry(
        None,
        "Divides rewards by the discounted return's standard deviation, or by more to keep rewards within ± `clip`.",
        clip=(Positive, 10.0),
    ),
}


def check_stack(stack: Mapping[str, Any]) -> Stack:
    """Return the stack with its defaults filled in, and without the entries that are null or false."""
    checked = {}
    for name, options in stack.items():
        if options is None or options is False:
            continue
        options = {} if options is True else options
        if not isinstance(options, dict):
            raise InputError(f"wrappers.{name} should be a mapping of options, or null to drop it.")
        only = options.get("only")
        if "_target_" in options:
            checked[name] = options
        elif name in BUILT_IN:
            if only not in (None, *PHASES) or (only and not BUILT_IN[name][1]):
                allowed = "should be train or eval" if BUILT_IN[name][1] else "is part of the policy, which keeps it"
                raise InputError(f"wrappers.{name}.only={only} is not allowed: it {allowed}.")
            arguments = {key: value for key, value in options.items() if key != "only"}
            checked[name] = BUILT_IN[name][0].parse(arguments, f"wrappers.{name}").model_dump()
            checked[name] |= {"only": only} if only else {}
        else:
            hint = suggest(name, BUILT_IN)
            raise InputError(f"unknown wrapper {name}. {hint} Your own needs a _target_, as module:Class.")
    return checked


def stack_for(phase: str, stack: Stack) -> Stack:
    """Return the entries for "train" or "eval". An `only` that is neither is passed on to a user's wrapper."""
    return {
        name: {key: value for key, value in options.items() if (key, value) != ("only", phase)}
        for name, options in stack.items()
        if options.get("only") == phase or options.get("only") not in PHASES
    }


def env_side(stack: Stack) -> Stack:
    """Return the entries that wrap the env itself, which is all of them but the normalisers."""
    return {name: options for name, options in stack.items() if "_target_" in options or BUILT_IN[name][1]}


def emulator_kwargs(stack: Stack) -> dict[str, Any]:
    """Return the Atari emulator arguments that the stack implies, so that no frame is skipped or greyed twice."""
    kwargs: dict[str, Any] = {}
    if "frame_skip" in stack:
        kwargs["frameskip"] = 1
    if "grey_resize" in stack:
        kwargs["obs_type"] = "grayscale"
    if (probability := stack.get("sticky_actions", {}).get("probability")) is not None:
        kwargs["repeat_action_probability"] = probability
    return kwargs


def check_emulator_kwargs(stack: Stack, user_kwargs: dict[str, Any], default_kwargs: dict[str, Any]) -> None:
    """Refuse a stack that conflicts with the arguments that the user gave to an Atari emulator."""
    skip = stack.get("frame_skip", {})
    if (default_kwargs | user_kwargs).get("obs_type") == "ram" and ("grey_resize" in stack or skip.get("max_pool")):
        raise InputError(
            "obs_type=ram gives bytes, which wrappers.grey_resize and wrappers.frame_skip.max_pool would treat as a "
            "picture. Use wrappers=atari_ram."
        )
    if user_kwargs.get("obs_type") == "rgb" and "grey_resize" in stack:
        raise InputError(
            "wrappers.grey_resize would overrule env.kwargs.obs_type=rgb. For colour, add wrappers.grey_resize=null."
        )
    if skip and user_kwargs.get("frameskip", 1) not in (1, skip.get("frames")):
        raise InputError(
            "wrappers.frame_skip would overrule env.kwargs.frameskip. "
            "Set wrappers.frame_skip.frames instead, or add wrappers.frame_skip=null."
        )


def wrap(env: Any, stack: Stack, has_agents: Callable[[Any], bool], env_index: int) -> Any:
    for name, options in env_side(stack).items():
        if "_target_" not in options and has_agents(env):
            raise InputError(f"wrappers.{name} wraps single-agent envs only. Drop it, or name your own wrapper.")
        arguments = {key: value for key, value in options.items() if key != "_target_"}
        wrapper = import_object(options["_target_"]) if "_target_" in options else BUILT_IN[name][1]
        try:
            env = call_with_index(partial(wrapper, env), arguments, env_index, wrapper)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            cause = describe_error(error)
            raise InputError(f"wrappers.{name} cannot wrap this env with {arguments}, and raised{cause}") from error
    return env
