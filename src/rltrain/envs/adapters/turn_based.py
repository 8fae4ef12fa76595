"""Adapts a PettingZoo env with the AEC API, in which the players take turns. One step is one move."""

from copy import deepcopy
from typing import Any

import numpy as np

from rltrain.envs.adapters.base import Adapter, AdapterStep, Options
from rltrain.envs.adapters.pettingzoo_envs import scalar_reward
from rltrain.envs.adapters.step_values import check_observed, read_flag
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces


class TurnBasedAdapter(Adapter):
    """Only the player to move is present. A seat gets its reward when its turn comes, as `last()` gives it.

    A seat that waits is neither terminated nor truncated. If a game ends before its first move, one step of nobody's
    reports that.
    """

    def __init__(self, env: Any, time_limit: int | None) -> None:
        self.env = env
        self.time_limit = time_limit
        agents = tuple(env.possible_agents)
        self.seat_of = {agent: seat for seat, agent in enumerate(agents)}
        observation_spaces, action_spaces = (
            tuple(map(space_of, agents)) for space_of in (env.observation_space, env.action_space)
        )
        self.spaces = Spaces("named", agents, observation_spaces, action_spaces, takes_turns=True)

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        self.reset_env(seed, options)
        self.returns = [0.0] * self.spaces.num_agents
        self.moves = 0
        self.playing = set(self.env.agents)  # each of these is owed a last turn
        step = self._next_turn()
        return [seen if seat == self.mover else None for seat, seen in enumerate(step.observations)], step.infos

    def step(self, actions: list[Any]) -> AdapterStep:
        if self.mover is not None:
            self.env.step(actions[self.mover])
        self.moves += 1
        return self._next_turn()

    def _next_turn(self) -> AdapterStep:
        """Give each seat whose game has ended its last turn, until a player is to move or the game is over."""
        env = self.env
        count = self.spaces.num_agents
        observations: list[Any] = [None] * count
        rewards = [0.0] * count
        terminated = [False] * count
        truncated = [False] * count
        infos: list[Any] = [{}] * count
        self.mover: int | None = None
        while self.mover is None and env.agents:
            seat = self.seat_of[agent := env.agent_selection]
            observation, reward, has_ended, is_cut, infos[seat] = env.last()
            rewards[seat] += scalar_reward(reward)
            has_ended, is_cut = read_flag(has_ended, "terminated"), read_flag(is_cut, "truncated")
            if not (has_ended or is_cut):
                check_observed([agent], [observation], [True])
                observations[seat] = observation
                self.mover = seat
                self.playing.add(agent)
                continue
            if terminated[seat] or truncated[seat]:
                raise InputError(
                    f"{agent} is still in the game after its last turn. "
                    "In step, call self._was_dead_step(action) for a player that is terminated or truncated."
                )
            terminated[seat], truncated[seat] = has_ended, not has_ended
            observations[seat] = None if has_ended else deepcopy(observation)  # the next turn may reuse its array
            self.playing.discard(agent)
            env.step(None)
        if missing := self.playing.difference(env.agents):
            raise InputError(
                f"{min(missing, key=self.seat_of.__getitem__)} left `agents` with no last turn, so its final reward is "
                "lost. Only mark it as terminated or truncated, and let self._was_dead_step(action) remove it."
            )
        is_out_of_time = self.moves == self.time_limit
        for agent in env.agents if is_out_of_time else ():
            if (seat := self.seat_of[agent]) != self.mover:
                rewards[seat] += scalar_reward(env._cumulative_rewards[agent])  # it is what `last()` would give
            observations[seat] = deepcopy(env.observe(agent))
            terminated[seat] = read_flag(env.terminations[agent], "terminated")
            truncated[seat] = not terminated[seat]
        self.returns = [total + reward for total, reward in zip(self.returns, rewards)]
        if is_over := is_out_of_time or self.mover is None:
            self.mover = None
        return AdapterStep(observations, rewards, terminated, truncated, infos, is_over)

    def scores(self) -> tuple[list[float], float]:
        return self.returns, sum(self.returns)

    def acts_next(self, agent: Any) -> bool:
        return self.seat_of[agent] == self.mover

    def state(self) -> np.ndarray:
        return np.ravel(self.env.state())
