"""Pig, a game of dice. You roll as often as you dare. A one loses the turn's points, and holding banks them.

rltrain algo=ppo env=pig:Pig
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

GOAL = 50
ROLL, HOLD = 0, 1


class Pig(AECEnv):
    metadata = {"name": "pig"}  # noqa: RUF012

    def __init__(self):
        self.possible_agents = ["first", "second"]
        self.moves = spaces.Discrete(2)
        self.view = spaces.Dict(observation=spaces.Box(0, GOAL + 6, (3,)), action_mask=spaces.Box(0, 1, (2,), np.int8))
        self.dice = np.random.default_rng()

    def observation_space(self, agent):
        return self.view

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.dice = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.agent_selection = self.agents[0]
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.banked = dict.fromkeys(self.agents, 0)
        self.at_stake = 0

    def observe(self, agent):
        """A player sees its own points first, so the same network can play either seat."""
        points = [self.banked[agent], self.banked[other(agent)], self.at_stake]
        return {"observation": np.float32(points), "action_mask": np.int8([True, self.at_stake > 0])}

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player] or self.truncations[player]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[player] = 0.0  # last() has just paid it, and would otherwise pay it again
        die = int(self.dice.integers(1, 7)) if action == ROLL else 0
        self.at_stake = 0 if die == 1 else self.at_stake + die
        if self.banked[player] + self.at_stake >= GOAL:
            self.rewards = {player: 1.0, other(player): -1.0}
            self._accumulate_rewards()
            self.terminations = dict.fromkeys(self.agents, True)
        elif action == HOLD or die == 1:
            self.banked[player] += self.at_stake
            self.at_stake = 0
            self.agent_selection = other(player)


def other(player):
    return "second" if player == "first" else "first"


def hold_at_20(observation):
    """This rule earns the most points in a turn, but pays no heed to who is ahead."""
    return HOLD if observation["observation"][2] >= 20 else ROLL
