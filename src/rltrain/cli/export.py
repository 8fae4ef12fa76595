"""`rltrain export RUN`"""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from rltrain.cli.arguments import output_file, run_and_options
from rltrain.cli.outputs import Output, is_exported_policy
from rltrain.envs.wrappers.stack import env_side, stack_for
from rltrain.errors import InputError
from rltrain.export.onnx_file import CHECKED_OBSERVATIONS, to_onnx, verify
from rltrain.export.raw_policy import RawPolicy
from rltrain.learner.resizing import resized
from rltrain.policies.action_distribution import is_squashed
from rltrain.policies.trained import load_trained
from rltrain.runs.folder import RunFolder
from rltrain.schema import Count, Schema, Text, Whole
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces
from rltrain.spaces.resizing import with_rows
from rltrain.spaces.sets import MAX_EDGES, MAX_ENTITIES
from rltrain.system.terminal import WARNING, say, show, table

# These wrappers change only the learning signal, so a deployed policy does not need them.
_TRAINING_ONLY = ("clip_reward", "life_loss")


Entities = Annotated[Count, Field(le=MAX_ENTITIES)]


class Options(Schema):
    at: Literal["latest", "best"] | Whole | None = None
    out: str | None = None
    entities: Entities | dict[Text, Entities] | None = None
    edges: Annotated[Count, Field(le=MAX_EDGES)] | None = None
    trust: bool = False


def run(arguments: list[str]) -> int:
    path, values = run_and_options(arguments, "export")
    options = Options.parse(values)
    folder = RunFolder.existing(path)
    out = Output(output_file(options.out, folder.path / "policy.onnx"), is_exported_policy)
    trained = load_trained(path, options.at, "cpu", options.trust)
    settings = trained.settings
    policy = RawPolicy(resized(trained.algorithm, _sizes(trained.algorithm.spaces, options)).requires_grad_(False))
    wrappers = env_side(stack_for("eval", settings.wrappers))
    wrappers = {name: kwargs for name, kwargs in wrappers.items() if name not in _TRAINING_ONLY}
    with torch.no_grad():
        notes = {"algo": settings.algo["name"], "env": settings.env.id, "steps": trained.steps, "wrappers": wrappers}
        notes["sampling"] = sampling = _how_to_sample(policy)
        notes["deterministic"] = trained.deterministic
        data = to_onnx(policy, notes)
        difference = verify(data, policy)
        inputs = policy.examples(1)
        outputs = dict(zip(policy.output_names, policy(*inputs.values())))

    out.write(data)
    rows = [
        [side, name, str(tensor.dtype).removeprefix("torch."), " × ".join(["batch", *map(str, tensor.shape[1:])])]
        for side, tensors in (("input", inputs), ("output", outputs))
        for name, tensor in tensors.items()
    ]
    show(table(["", "name", "type", "shape"], rows))
    if policy.state_names:
        start = "life" if "life_loss" in settings.wrappers else "episode"
        say(f"Start each {start} with zeros as state.*, then feed next_state.* back.")
    if wrappers:
        say(f"You must still apply these env wrappers, in order: {', '.join(map(_as_call, wrappers.items()))}.")
    else:
        say("No env wrappers are needed.")
    if sampling:
        say(f"To sample an action: {sampling}")
    if not trained.deterministic and policy.spaces.seats and sampling:
        say(
            f"{WARNING}this player has learned a mixed strategy, so draw its moves as it was scored, by sampling. "
            "`action` is the greedy move, which an opponent may learn to exploit.",
            "yellow",
        )
    elif not trained.deterministic:
        say(
            f"{WARNING}this run needs sampling: it was scored with sampled actions, and `action` is the greedy "
            f"one. rltrain.load samples. To score the greedy one: rltrain eval {folder.quoted} "
            f"{'' if options.at is None else f'at={options.at} '}deterministic=true",
            "yellow",
        )
    say(f"Wrote {out.path}. On {CHECKED_OBSERVATIONS} observations it matches the checkpoint to {difference:.1g}.")
    return 0


def _sizes(spaces: Spaces, options: Options) -> Spaces:
    """Return the spaces with the numbers of entities and edges that were asked for. One number is for every set."""
    if options.entities is None and options.edges is None:
        return spaces
    if not spaces.sets or (options.edges and not spaces.max_edges):
        key, needed = ("edges", "graph with edges") if options.edges else ("entities", "set of entities")
        raise InputError(f"this policy reads no {needed}. Leave out {key}=.")
    names = {entities.part.key: entities.part.name for entities in spaces.sets}
    asked = dict.fromkeys(names, options.entities) if isinstance(options.entities, int) else options.entities or {}
    if unknown := asked.keys() - names.keys():
        raise InputError(f"entities= names {min(unknown)}, but the sets are {', '.join(names)}.")
    return with_rows(spaces, {names[key]: count for key, count in asked.items()}, options.edges)


def _how_to_sample(policy: RawPolicy) -> str | None:
    if (distribution := policy.example_distribution) is None:
        return None
    parts = [part for codec in policy.spaces.actions for part in codec.parts]
    continuous = [part for part in parts if isinstance(part, ContinuousPart)]
    steps = ["draw from `probabilities`"] if len(continuous) < len(parts) else []
    if continuous:
        squash = "take c + r tanh((x - c) / r), where the bounds are c ± r"
        steps.append(
            f"draw x from N(`mean`, `std`), and {squash if is_squashed(distribution) else 'clip it to the bounds'}"
        )
    if any(part.has_one_sided for part in continuous):
        steps.append("a dimension with one bound has an exponential scale, which the manual gives")
    if "previous_action" in policy.state_names:
        steps.append("feed that action back as state.previous_action, one-hot or scaled to [-1, 1]")
    return "; ".join(steps) + "."


def _as_call(wrapper: tuple[str, dict[str, Any]]) -> str:
    name, kwargs = wrapper
    return f"{name}({', '.join(f'{key}={value}' for key, value in kwargs.items())})"
