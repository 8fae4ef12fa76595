"""Records what hindsight replay needs to know about a step in order to compute its reward for another goal.

A frame is one step of the layer that has `compute_reward`. A wrapper such as frame_skip takes several for each action.
"""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.goals.methods import ACHIEVED_KEY, DESIRED_KEY, GoalMethods, has_goals, info_columns
from rltrain.envs.goals.wrapper_trials import WrapperTrial, cannot_relabel, checked_rewards, copy_of, reward_layers
from rltrain.envs.wrappers.layers import methods
from rltrain.errors import InputError
from rltrain.spaces.observations import Arrays


class GoalRecorder(GoalMethods):
    """Hooks `step` in the layer that has `compute_reward` and in every wrapper around it. Frame F gives these columns:

    F/info/ENTRY  its info entries
    F/goals       [3, goal size]: the achieved goal, and the desired goal before and after the frame
    F/reward      its reward
    F/wrapper/N   for the Nth wrapper, if it changed the reward in a step that ended with this frame: the reward
                  that it received, the reward that it returned, the slope between them, and its number of frames

    The goals and the reward are left out where the step's own observations and reward are the same.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(partial(methods, env), env.observation_space)
        self.layers = reward_layers(env)
        for layer in reversed(self.layers):
            if has_goals(getattr(layer.observation_space, "spaces", None)):
                self.space = layer.observation_space
        self.checked: set[int] = set()  # the wrappers that are known to transform both goals equally
        self.desired: Any = None
        self._clear()
        for number, layer in enumerate(self.layers):
            layer.step = partial(self._step, number, layer.step)
        if self.layers:
            self.layers[0].reset = partial(self._reset, self.layers[0].reset)

    def _clear(self) -> None:
        self.info_columns: Arrays = {}
        self.frame_columns: Arrays = {}
        self.is_changed = False
        self.frames = 0
        self.results: list[list[Any]] = [[] for _ in self.layers]

    def _reset(self, reset: Any, *arguments: Any, **options: Any) -> Any:
        result = reset(*arguments, **options)
        if isinstance(result, tuple) and has_goals(result[0]):
            self.desired = np.array(result[0][DESIRED_KEY])
        return result

    def _step(self, number: int, step: Any, action: Any) -> Any:
        if number == len(self.layers) - 1:
            self._clear()
        first_frame = self.frames
        if number:
            self.results[number - 1] = []
        result = step(action)
        if len(result) != 5:  # the old Gym API, which the ReturnRecorder reports
            return result
        observation, reward, terminated, truncated, info = result
        if type(reward) is not float:
            reward = float(np.ravel(reward)[0])
        snapshot = observation
        if has_goals(observation):  # copy the goals, since a wrapper may overwrite them
            snapshot = observation | {key: np.array(observation[key]) for key in (ACHIEVED_KEY, DESIRED_KEY)}
        if not number:
            self._record_frame(snapshot, reward, info)
        elif inner := self.results[number - 1]:
            self._record_wrapper(number, action, inner, snapshot, reward, self.frames - first_frame)
        self.results[number].append((snapshot, reward, terminated, truncated, info))
        return observation, reward, terminated, truncated, info

    def _record_frame(self, observation: Any, reward: float, info: Any) -> None:
        frame = self.frames
        self.frames += 1
        self.info_columns |= {f"{frame}/info/{name}": value for name, value in info_columns(info).items()}
        self.frame_columns[f"{frame}/reward"] = np.asarray(reward)
        if has_goals(observation):
            goals = observation[ACHIEVED_KEY], self.desired, observation[DESIRED_KEY]
            self.frame_columns[f"{frame}/goals"] = np.array([goal.ravel() for goal in goals])
            self.desired = observation[DESIRED_KEY]

    def _record_wrapper(
        self, number: int, action: Any, inner: list[Any], observation: Any, reward: float, frames: int
    ) -> None:
        wrapper = self.layers[number]
        before = inner[-1][0]
        # A wrapper that leaves the reward unchanged returns the same object, whereas any arithmetic creates a new one.
        changes_reward = len(inner) > 1 or reward is not inner[0][1] or isinstance(wrapper, gym.RewardWrapper)
        changes_goals = (
            has_goals(before)
            and has_goals(observation)
            and any(observation[key].tobytes() != before[key].tobytes() for key in (ACHIEVED_KEY, DESIRED_KEY))
        )
        self.is_changed |= changes_reward or changes_goals
        try:
            if changes_goals and number not in self.checked:
                WrapperTrial(wrapper, action, inner).check_goals_change_alike()
                self.checked.add(number)
            if changes_reward:
                slope = WrapperTrial(wrapper, action, inner).slope()
                record = sum(result[1] for result in inner), reward, slope, frames
                self.frame_columns[f"{self.frames - 1}/wrapper/{number}"] = np.array(record)
        except InputError:
            raise
        except Exception as error:
            raise cannot_relabel(wrapper, f"repeating its step on a copy raised {error!r}") from error

    def write(self, info: Arrays, shape: tuple[int, int], row: int) -> None:
        """Put the latest step's columns into this env's row of `info`, whose arrays are [*shape, ...]."""
        for name, value in (self.info_columns | self.frame_columns if self.is_changed else self.info_columns).items():
            if name not in info:
                info[name] = np.full((*shape, *value.shape), np.nan, np.float32)
            info[name][row] = value

    def wrapper_rewards(self, number: int, new: np.ndarray, received: np.ndarray, returned: np.ndarray) -> np.ndarray:
        """Apply a reward wrapper to `new` rewards, and check that it still maps `received` to `returned`."""
        wrapper = copy_of(self.layers[number])
        unique, indices = np.unique(np.concatenate([new, received]), return_inverse=True)
        return checked_rewards(wrapper, lambda: np.array(list(map(wrapper.reward, unique.tolist())))[indices], returned)
