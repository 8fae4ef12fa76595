"""Any turn-based game of OpenSpiel as a PettingZoo env. It needs the games extra.

rltrain algo=ppo env=spiel:Game env.kwargs.name=kuhn_poker
"""

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv


class Game(AECEnv):
    metadata = {"name": "open_spiel"}  # noqa: RUF012

    def __init__(self, name="kuhn_poker"):
        self.game = game = pyspiel.load_game_as_turn_based(name)
        # The information state is all that a player has seen. OpenSpiel's observation may leave out the history.
        self.has_history = game.get_type().provides_information_state_tensor
        size = game.information_state_tensor_size() if self.has_history else game.observation_tensor_size()
        self.possible_agents = [f"player_{seat}" for seat in range(game.num_players())]
        self.moves = spaces.Discrete(game.num_distinct_actions())
        self.view = spaces.Dict(
            observation=spaces.Box(-np.inf, np.inf, (size + game.num_players(),), np.float32),
            action_mask=spaces.Box(0, 1, (game.num_distinct_actions(),), np.int8),
        )
        self.np_random = np.random.default_rng()

    def observation_space(self, agent):
        return self.view

    def action_space(self, agent):
        return self.moves

    def view_of(self, position, seat):
        """Return what a seat knows. One network plays every seat, so this includes which seat it is."""
        known = position.information_state_tensor(seat) if self.has_history else position.observation_tensor(seat)
        is_seat = [each == seat for each in range(self.game.num_players())]
        mask = np.zeros(self.moves.n, np.int8)
        mask[position.legal_actions(seat)] = 1
        return {"observation": np.array(known + is_seat, np.float32), "action_mask": mask}

    def observe(self, agent):
        return self.view_of(self.position, self.possible_agents.index(agent))

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.position = self.game.new_initial_state()
        self.returns = [0.0] * len(self.agents)
        self.deal()

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection] = 0.0
        self.position.apply_action(action)
        return self.deal()

    def deal(self):
        """Play chance's moves, pay the rewards, and give the turn to the next player."""
        position = self.position
        while position.is_chance_node():
            position.apply_action(pyspiel.sample_action(position.chance_outcomes(), self.np_random.random())[0])
        before, self.returns = self.returns, position.returns()
        self.rewards = {agent: new - old for agent, new, old in zip(self.agents, self.returns, before)}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, position.is_terminal())
        self.agent_selection = self.agents[max(0, position.current_player())]
