"""Tiny games, each of which shows one way to get turns wrong."""

import random

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Game(AECEnv):
    """A subclass gives `begin`, `play`, which returns the rewards, and `observe`. It sets `mover`, or None to end."""

    metadata = {"name": "toy", "render_modes": ["rgb_array"], "render_fps": 2}
    possible_agents = ["a", "b"]
    view = spaces.Box(-100, 100, (2,))
    moves = spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.np_random = np.random.default_rng(0)

    def observation_space(self, agent):
        return self.view

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.turn = 0
        self.options = options
        self.pay(self.begin() or {})

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection] = 0.0
        self.turn += 1
        return self.pay(self.play(action) or {})

    def pay(self, rewards):
        self.rewards = {agent: rewards.get(agent, 0.0) for agent in self.agents}
        self._accumulate_rewards()
        if self.mover is None:
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = self.mover or self.agents[0]
        self._deads_step_first()

    def render(self):
        return np.full((32, 32, 3), 20 * self.turn, np.uint8)

    def close(self):
        pass


class Fixed(Game):
    """The seats move in `order`, and each move pays `rewards`. A seat sees its own number and the move's."""

    def __init__(self, order="aba", rewards=({}, {}, {"a": 1, "b": -1}), ante=None, leaves=None, **kwargs):
        super().__init__(**kwargs)
        self.possible_agents = ["a", "b", "c"] if "c" in order else ["a", "b"]
        self.order, self.payments, self.ante, self.leaves = order, rewards, ante, leaves or {}

    def begin(self):
        self.mover = self.order[0]
        return self.ante

    def play(self, action):
        self.mover = self.order[self.turn : self.turn + 1] or None
        for agent, turn in self.leaves.items():
            if turn == self.turn:
                self.terminations[agent] = True
        return self.payments[self.turn - 1] if self.turn <= len(self.payments) else {}

    def observe(self, agent):
        return np.array([self.possible_agents.index(agent), self.turn], np.float32)


class Walkover(Fixed):
    """Half of the games are over before anyone moves."""

    def begin(self):
        self.mover = None if self.np_random.random() < 0.5 else "a"
        return {} if self.mover else {"a": -3, "b": 3}


class NeverLeaves(Fixed):
    def _was_dead_step(self, action):
        pass


class LeavesAtOnce(Fixed):
    def pay(self, rewards):
        super().pay(rewards)
        self.agents = self.agents if self.mover else []


class Unlike(Fixed):
    def action_space(self, agent):
        return spaces.Discrete(2 + (agent == "b"))


class Nim(Game):
    """Players take 1 or 2 stones, and whoever takes the last wins. The winning move leaves a multiple of 3."""

    view = spaces.Dict(observation=spaces.Box(0, 1, (8,)), action_mask=spaces.Box(0, 1, (2,), np.int8))

    def begin(self):
        self.stones = (self.options or {}).get("stones") or int(self.np_random.integers(1, 8))
        self.mover = "a"

    def play(self, action):
        assert action < self.stones
        self.stones -= action + 1
        mover, other = ("a", "b") if self.mover == "a" else ("b", "a")
        self.mover = other if self.stones else None
        return {} if self.stones else {mover: 1, other: -1}

    def observe(self, agent):
        return nim_view(self.stones if agent == self.mover else 0)


def nim_view(stones):
    return {"observation": np.eye(8, dtype=np.float32)[stones], "action_mask": np.int8([stones > 0, stones > 1])}


class NimWithInfo(Nim):
    view = spaces.Box(0, 1, (8,))

    def pay(self, rewards):
        super().pay(rewards)
        self.infos = {agent: {"action_mask": nim_view(self.stones)["action_mask"]} for agent in self.agents}

    def observe(self, agent):
        return super().observe(agent)["observation"]


def perfect(observation):
    return max(0, observation["observation"].argmax() % 3 - 1)


def one_stone(observation):
    return 0


def first_free(observation):
    return observation["action_mask"].argmax()


def cheat(observation):
    return 1


class Moody:
    """Its moves depend on the global generator, and on how often it has moved in this game."""

    def reset(self):
        self.count = 0

    def act(self, observation):
        self.count += 1
        return (self.count + (random.random() < 0.3)) % 2 * int(observation["action_mask"][1])


class Secret(Game):
    """Each seat is shown a bit of its own on its first turn, and is paid for repeating it on its third."""

    def begin(self):
        self.bits = dict(zip("ab", self.np_random.integers(2, size=2).tolist()))
        self.mover = "a"

    def play(self, action):
        mover = self.mover
        self.mover = "ababab"[self.turn : self.turn + 1] or None
        return {mover: float(action == self.bits[mover])} if self.turn > 4 else {}

    def observe(self, agent):
        return np.array([(2 * self.bits[agent] - 1) * (self.turn < 2), self.turn // 2], np.float32)


class OddOneOut(Game):
    """Three seats each choose a side unseen. One that stands alone takes a point from each of the others."""

    possible_agents = ["a", "b", "c"]

    def begin(self):
        self.sides = []
        self.mover = "a"

    def play(self, action):
        self.sides.append(action)
        self.mover = "abc"[self.turn : self.turn + 1] or None
        if self.mover or len(set(self.sides)) == 1:
            return {}
        return {seat: 2 if self.sides.count(side) == 1 else -1 for seat, side in zip("abc", self.sides)}

    def observe(self, agent):
        return np.zeros(2, np.float32)


class Board(Game):
    """The mover wins by naming the first plane's corner. The board is not square, so its axes cannot be confused."""

    view = spaces.Box(0, 1, (4, 5, 2), np.int8)

    def begin(self):
        self.board = self.np_random.integers(2, size=(4, 5, 2), dtype=np.int8)
        self.mover = "a"

    def play(self, action):
        self.mover = None
        won = 2.0 * (action == self.board[0, 4, 0]) - 1
        return {"a": won, "b": -won}

    def observe(self, agent):
        return self.board


class Hands(ParallelEnv):
    """Rock, paper, scissors, where rock's win counts double. Only (¼, ½, ¼) cannot be exploited."""

    metadata = {"name": "hands"}
    possible_agents = ["left", "right"]
    payoffs = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0]])
    view = spaces.Box(0, 1, (1,))
    moves = spaces.Discrete(3)

    def observation_space(self, agent):
        return self.view

    def action_space(self, agent):
        return self.moves

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self.each(np.ones(1, np.float32)), self.each({})

    def step(self, actions):
        won = float(self.payoffs[actions["left"], actions["right"]])
        self.agents = []
        rewards = {"left": won, "right": -won}
        return self.each(np.ones(1, np.float32)), rewards, self.each(True), self.each(False), self.each({})


def rock(observation):
    return 0
