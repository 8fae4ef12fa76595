"""Records a simulator's evaluation episodes, by showing them one at a time to the recorder of single envs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rltrain.collection.collector import on_host
from rltrain.data.datasets.recording import Recorder
from rltrain.envs.adapters.base import Adapter, AdapterStep, Options
from rltrain.envs.vector import Episode, Step
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import assemble, leaves
from rltrain.spaces.observations import MASK_KEY, Arrays, ObservationPart


class BatchRecording(Adapter):
    """`watch` keeps each step. When an episode ends, this acts as an env that goes through that episode again."""

    env = None

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self.recorder = Recorder(self)
        self.steps: list[Any] = []
        self.recorded: dict[int, tuple[Episode, Any]] = {}  # by the episode's identity

    def watch(self, observation: Any, action: Any, step: Step, episodes: Sequence[Episode]) -> None:
        self.steps.append(on_host((observation, action, step.next_observation, step.reward, step.terminated)))
        for episode in episodes:
            self.row = episode.env
            self.remaining = self.steps[-episode.length :][::-1]
            self.recorder.reset(None)
            while self.remaining:
                (actions,) = self.spaces.decode(self.remaining[-1][1][None, self.row])
                self.recorder.step(actions)
            self.recorded[id(episode)] = episode, self.recorder.episodes.pop()

    def recorder_of(self, episodes: Sequence[Episode]) -> Recorder:
        """Return the recorder, with only these episodes. It has seen others if a step cap was tried first."""
        self.recorder.episodes = [self.recorded[id(episode)][1] for episode in episodes]
        return self.recorder

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        return self._seen(self.remaining[-1][0])

    def step(self, actions: list[Any]) -> AdapterStep:
        _, _, fields, reward, terminated = self.remaining.pop()
        observations, infos = self._seen(fields)
        is_over = not self.remaining
        ended = is_over and bool(terminated[self.row, 0])
        return AdapterStep(observations, reward[self.row], [ended], [is_over and not ended], infos, is_over)

    def scores(self) -> tuple[list[float], float]:
        raise NotImplementedError("the simulator's own tally scores the episodes")

    def _seen(self, fields: Arrays) -> tuple[list[Any], list[Any]]:
        """Return the observation and the info that a single env would have given."""
        spaces = self.spaces
        codec = spaces.actions[0]
        masks: list[Any] = [
            fields[slot.mask_field][self.row, 0][slot.usable[0]] if spaces.masked and not slot.continuous else None
            for slot in codec.slots
        ]
        mask = assemble(codec.space, iter(masks))
        values = {part.path: _raw(part, fields[part.field][self.row, 0]) for part in spaces.observations[0]}
        values |= {(MASK_KEY, *part.path): part_mask for part, part_mask in zip(codec.parts, masks)}
        space = spaces.observation_spaces[0]
        parts = (np.asarray(values[path], leaf.dtype).reshape(leaf.shape) for path, leaf in leaves(space))
        return [assemble(space, parts)], [{MASK_KEY: mask} if spaces.masked else {}]


def _raw(part: ObservationPart, stored: np.ndarray) -> np.ndarray:
    """Undo `ObservationPart.write`."""
    space = part.space
    if part.is_spatial:
        return stored.reshape([space.shape[axis] for axis in part.axes]).transpose(np.argsort(part.axes))
    return stored + np.ravel(space.start) if part.kind == "categorical" else stored
