"""The teachers of `algo.teacher`. Each gives its action for the observation that the learner is about to act on."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.envs.batched.values import to_tensor
from rltrain.envs.vector import VectorEnv
from rltrain.maths.distributions import one_hot
from rltrain.maths.trees import Tensors, tree_map, zero_where
from rltrain.runtime.randomness import Random
from rltrain.spaces.agents import Spaces
from rltrain.state.encoding import digest


class Teacher:
    """This one is the random policy. Actions are [envs, agents, size], as the env takes them from an algorithm."""

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces

    def advise(self, observation: Tensors, random: Random) -> Tensor:
        batch = next(iter(observation.values())).shape[:2]
        parts = []
        for slot in self.spaces.action_slots:
            numbers = 2 * random.uniform(*batch, *slot.shape) - 1
            allowed = observation.get(slot.mask_field)
            parts.append(
                numbers if slot.continuous else (numbers if allowed is None else numbers + 3 * allowed).argmax(-1)
            )
        return torch.cat(parts, dim=-1)

    def restart(self, num_envs: int) -> None:
        """Forget everything, because all envs begin new episodes."""

    def follow(self, action: Tensor, done: Any) -> None:
        """Note the action that the envs took, which need not be the teacher's, and where it ended an episode."""

    def save(self) -> dict[str, Any]:
        return {}

    def restore(self, saved: dict[str, Any]) -> str | None:
        """Return why the teacher will not go on as it would have, or None if it will."""
        return None


class ScriptedTeacher(Teacher):
    """A user's own policy. It lives beside the envs, which also reset and restore it."""

    def __init__(self, envs: VectorEnv) -> None:
        super().__init__(envs.spaces)
        self.envs = envs

    def advise(self, observation: Tensors, random: Random) -> Tensor:
        action = to_tensor(self.envs.scripted_action())
        return action.to(random.device, torch.float32 if self.spaces.continuous else torch.int64)


class TrainedTeacher(Teacher):
    """Another run's policy, with its own normaliser and hidden state."""

    def __init__(self, algorithm: Algorithm, deterministic: bool) -> None:
        super().__init__(algorithm.spaces)
        self.algorithm = algorithm
        self.deterministic = deterministic
        self.checksum = digest(dict(algorithm.state_dict()))
        self.state: Tensors = {}

    def advise(self, observation: Tensors, random: Random) -> Tensor:
        algorithm = self.algorithm
        # If the learner has more stacked frames, the teacher gets the latest. It has no use for a field that is absent.
        fields = {
            name: _latest(observation[name], field.shape)
            for name, field in self.spaces.fields.items()
            if name in observation
        }
        num_envs = len(next(iter(fields.values())))
        noise = None if self.deterministic else algorithm.noise(random, 1, num_envs)[0]
        for name in self.spaces.fields.keys() - fields.keys():
            fields[name] = torch.zeros(
                num_envs, self.spaces.num_agents, *self.spaces.fields[name].shape, device=random.device
            )
        action, self.state = algorithm.act(fields, self.state, noise)
        return as_executed(self.spaces, algorithm.env_action(action))

    def restart(self, num_envs: int) -> None:
        self.state = self.algorithm.initial_state(num_envs)

    def follow(self, action: Tensor, done: Any) -> None:
        if self.state:
            self.state = zero_where(to_tensor(done, action.device), after_action(self.spaces, self.state, action))

    def save(self) -> dict[str, Any]:
        return {"checksum": self.checksum, "state": tree_map(Tensor.cpu, self.state)}

    def restore(self, saved: dict[str, Any]) -> str | None:
        if saved.get("checksum") != self.checksum:
            return "the teacher's weights have changed"
        self.state = tree_map(lambda tensor: tensor.to(self.algorithm.acting_device), saved["state"])
        return None


def teacher_misfit(teacher: Spaces, learner: Spaces) -> str | None:
    """Return why a trained teacher cannot read the learner's observations or give its actions, or None if it can."""
    if teacher.frame_stack == learner.frame_stack:
        return learner.misfit(teacher)
    if teacher.frame_stack > learner.frame_stack:
        return f"it reads {teacher.frame_stack} stacked frames, and this run has {learner.frame_stack}"
    for parts, own_parts in zip(teacher.observations, learner.observations):
        sizes = {part.name: (part.shape[0] // learner.frame_stack, *part.shape[1:]) for part in own_parts}
        for part in parts:
            if sizes.get(part.name) != (part.shape[0] // teacher.frame_stack, *part.shape[1:]):
                return f"it reads {part.name} in another shape"
    if teacher.num_agents != learner.num_agents:
        return f"it has {teacher.num_agents} agents, and this run has {learner.num_agents}"
    return replace(learner, observation_spaces=teacher.observation_spaces, kinds=teacher.kinds).misfit(teacher)


def _latest(field: Tensor, shape: tuple[int, ...]) -> Tensor:
    return field[:, :, -shape[0] :] if shape else field


def as_executed(spaces: Spaces, action: Tensor) -> Tensor:
    """Clip the continuous parts of an action where the env would."""
    if not spaces.continuous:
        return action
    low, high = torch.as_tensor(spaces.action_limits, device=action.device)
    parts = [
        action[..., slot.columns].clamp(low[:, slot.columns], high[:, slot.columns])
        if slot.continuous
        else action[..., slot.columns]
        for slot in spaces.action_slots
    ]
    return torch.cat(parts, dim=-1)


def after_action(spaces: Spaces, state: Tensors, action: Tensor) -> Tensors:
    """Return a recurrent network's hidden state, with `action` as its previous action in place of its own choice."""
    if "previous_action" not in state:
        return state
    parts = [
        action[..., slot.columns].clamp(-1, 1)
        if slot.continuous
        else one_hot(action[..., slot.columns], slot.shape[1]).flatten(-2)
        for slot in spaces.action_slots
    ]
    embedded = torch.cat(parts, dim=-1)
    previous = state["previous_action"]
    # SEAC keeps each agent's action for every learner, on a further axis.
    return state | {
        "previous_action": (embedded if previous.dim() == 3 else embedded[:, :, None]).expand_as(previous).contiguous()
    }
