"""An env with every kind of part, for the tests on a second device."""

from gymnasium import spaces
from toy_envs import Strict


class Gearbox(Strict):
    """Random categorical and continuous observations. An action picks a gear and pushes."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            {"gear": spaces.Discrete(3), "lamps": spaces.MultiDiscrete([2, 4]), "speed": spaces.Box(-1, 1, (2,))}
        )
        self.action_space = spaces.Dict({"gear": spaces.Discrete(3), "push": spaces.Box(-2, 2, (2,))})

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        reward = float(action["gear"] + action["push"].sum())
        return self.observation_space.sample(), reward, self.count == 5, False, {}
