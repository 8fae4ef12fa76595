"""Adapts a PettingZoo env with the Parallel API, whose agents may leave and join during an episode."""

from typing import Any

import numpy as np

from rltrain.envs.adapters.base import Adapter, AdapterStep, Options
from rltrain.envs.adapters.returns import VECTOR_REWARD
from rltrain.envs.adapters.step_values import as_list, check_observed, read_flag, read_reward
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces


class PettingZooAdapter(Adapter):
    def __init__(self, env: Any, time_limit: int | None) -> None:
        self.env = env
        self.time_limit = time_limit
        agents = tuple(env.possible_agents)
        observation_spaces = tuple(map(env.observation_space, agents))
        self.spaces = Spaces("named", agents, observation_spaces, tuple(map(env.action_space, agents)))

    def reset(self, seed: int | None, options: Options = None) -> tuple[list[Any], list[Any]]:
        observations, infos = self.reset_env(seed, options)
        self.returns = [0.0] * self.spaces.num_agents
        self.steps = 0
        self.done_but_listed: set[Any] = set()
        self.acting: set[Any] = set(self.env.agents)
        present = {agent: observations[agent] for agent in self.acting}
        check_observed(list(present), list(present.values()), [True] * len(present))
        return self.spaces.split(present), self.spaces.split_info(infos)

    def step(self, actions: list[Any]) -> AdapterStep:
        agents = self.spaces.agents
        acting = self.acting
        actions_by_agent = {agent: action for agent, action in zip(agents, actions) if agent in acting}
        try:
            observations, rewards, terminated, truncated, infos = self.env.step(actions_by_agent)
        except KeyError as error:
            if error.args and error.args[0] in self.done_but_listed:
                raise InputError(
                    f"agent {error.args[0]} has ended, but the env still wants its action. To bring an agent back, "
                    "leave it out of `agents` for the step on which it ends."
                ) from error
            raise
        self.steps += 1
        for agent in acting:
            read_flag(terminated.get(agent, False), "terminated")
            read_flag(truncated.get(agent, False), "truncated")
        # Some envs keep an agent in `agents` after it is done. If they later report it as not done, it has rejoined.
        finished = {agent for agent in agents if terminated.get(agent) or truncated.get(agent)}
        revived = {agent for agent in self.done_but_listed if agent in observations and agent in terminated}
        self.done_but_listed = ((self.done_but_listed - revived) | finished) & set(self.env.agents)
        acting_next = self.acting = set(self.env.agents) - self.done_but_listed
        out_of_time = self.steps == self.time_limit
        agent_rewards = [scalar_reward(rewards.get(agent, 0.0)) if agent in acting else 0.0 for agent in agents]
        self.returns = [total + reward for total, reward in zip(self.returns, agent_rewards)]
        timed_out = [agent in acting and (out_of_time or bool(truncated.get(agent))) for agent in agents]
        ended = [
            agent not in acting or bool(terminated.get(agent)) or not (agent in acting_next or is_timed_out)
            for agent, is_timed_out in zip(agents, timed_out)
        ]
        visible = [observations.get(agent) if agent in acting or agent in acting_next else None for agent in agents]
        check_observed(agents, visible, [agent in acting_next and not out_of_time for agent in agents])
        is_over = out_of_time or not acting_next
        return AdapterStep(visible, agent_rewards, ended, timed_out, self.spaces.split_info(infos), is_over)

    def scores(self) -> tuple[list[float], float]:
        return self.returns, sum(self.returns)

    def acts_next(self, agent: Any) -> bool:
        return agent in self.acting


def scalar_reward(reward: Any) -> float:
    if not isinstance(reward, float) and len(as_list(reward)) != 1:
        raise InputError(VECTOR_REWARD.format(f"has {np.size(reward)} numbers for one agent"))
    return read_reward(reward)
