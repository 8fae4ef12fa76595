"""Records what hindsight must know of a step to work out its reward for another goal.

A frame is one step of the layer that has `compute_reward`. A wrapper such as frame_skip takes several at a time.
"""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rltrain.envs.goals.methods import ACHIEVED_KEY, DESIRED_KEY, GoalMethods, info_columns
from rltrain.envs.goals.wrapper_trials import (
    Trial,
    cannot_relabel,
    checked_rewards,
    copy_of,
    from_reward_outward,
    has_goals,
)
from rltrain.envs.vector import Step
from rltrain.envs.wrappers.layers import methods
from rltrain.errors import InputError
from rltrain.spaces.observations import Arrays


class GoalRecorder(GoalMethods):
    """Watches `step` in each layer, from the one that has `compute_reward` outward. Each frame F gives these columns:

    F/info/ENTRY  its info entries
    F/goals       [3, goal size]: the achieved goal, and the desired goal before and after the frame
    F/reward      its reward
    F/wrapper/N   for the Nth wrapper, if it changed the reward in a step that ended with this frame: the reward
                  that it got, the reward that it paid, the slope between them, and how many frames the step took

    The goals and the reward are left out where the step's own observations and reward are the same.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(partial(methods, env), env.observation_space)
        self.layers = from_reward_outward(env)
        for layer in reversed(self.layers):
            if has_goals(getattr(layer.observation_space, "spaces", None)):
                self.space = layer.observation_space
        self.checked: set[int] = set()  # the wrappers that are known to change both goals alike
        self.desired: Any = None
        self._clear()
        for number, layer in enumerate(self.layers):
            layer.step = partial(self._step, number, layer.step)
        if self.layers:
            self.layers[0].reset = partial(self._reset, self.layers[0].reset)

    def _clear(self) -> None:
        self.infos: Arrays = {}
        self.below_wrappers: Arrays = {}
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
        if len(result) != 5:  # the old Gym API, which is reported above
            return result
        observation, reward, terminated, truncated, info = result
        if type(reward) is not float:
            reward = float(np.ravel(reward)[0])
        kept = observation
        if has_goals(observation):  # a wrapper may write over them
            kept = observation | {key: np.array(observation[key]) for key in (ACHIEVED_KEY, DESIRED_KEY)}
        if not number:
            self._record_frame(kept, reward, info)
        elif inner := self.results[number - 1]:
            self._record_wrapper(number, action, inner, kept, reward, self.frames - first_frame)
        self.results[number].append((kept, reward, terminated, truncated, info))
        return observation, reward, terminated, truncated, info

    def _record_frame(self, observation: Any, reward: float, info: Any) -> None:
        frame = self.frames
        self.frames += 1
        self.infos |= {f"{frame}/info/{name}": value for name, value in info_columns(info).items()}
        self.below_wrappers[f"{frame}/reward"] = np.asarray(reward)
        if has_goals(observation):
            goals = observation[ACHIEVED_KEY], self.desired, observation[DESIRED_KEY]
            self.below_wrappers[f"{frame}/goals"] = np.array([goal.ravel() for goal in goals])
            self.desired = observation[DESIRED_KEY]

    def _record_wrapper(
        self, number: int, action: Any, inner: list[Any], observation: Any, reward: float, frames: int
    ) -> None:
        wrapper = self.layers[number]
        below = inner[-1][0]
        # A wrapper that leaves the reward alone hands on the same object. Any arithmetic makes a new one.
        changes_reward = len(inner) > 1 or reward is not inner[0][1] or isinstance(wrapper, gym.RewardWrapper)
        changes_goals = (
            has_goals(below)
            and has_goals(observation)
            and any(observation[key].tobytes() != below[key].tobytes() for key in (ACHIEVED_KEY, DESIRED_KEY))
        )
        self.is_changed |= changes_reward or changes_goals
        try:
            if changes_goals and number not in self.checked:
                Trial(wrapper, action, inner).check_goals_change_alike()
                self.checked.add(number)
            if changes_reward:
                slope = Trial(wrapper, action, inner).slope()
                record = sum(result[1] for result in inner), reward, slope, frames
                self.below_wrappers[f"{self.frames - 1}/wrapper/{number}"] = np.array(record)
        except InputError:
            raise
        except Exception as error:
            raise cannot_relabel(wrapper, f"repeating its step on a copy raised {error!r}") from error

    def write(self, step: Step, row: int) -> None:
        """Put the latest step's columns into this env's row of `step.info`."""
        for name, value in (self.infos | self.below_wrappers if self.is_changed else self.infos).items():
            if name not in step.info:
                step.info[name] = np.full((*step.reward.shape, *value.shape), np.nan, np.float32)
            step.info[name][row] = value

    def wrapper_rewards(self, number: int, new: np.ndarray, got: np.ndarray, paid: np.ndarray) -> np.ndarray:
        """Return what a reward wrapper pays for `new` rewards. For those that it `got`, it must still pay the same."""
        twin = copy_of(self.layers[number])
        values, places = np.unique(np.concatenate([new, got]), return_inverse=True)
        return checked_rewards(twin, lambda: np.array([twin.reward(each) for each in values.tolist()])[places], paid)
