"""Tiny tasks whose observations are sets and graphs, and encoders that read them by key."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

ROW = spaces.Box(-np.inf, np.inf, (2,))


class Auction(gym.Env):
    """Each step sells one lot, and pays 1 if it had the highest price. A price's units are far from 1.

    `form` says how the lots are observed. `passes` adds that many actions that sell nothing.
    """

    def __init__(self, form="table", slots=5, passes=0, forgives=False, most=None):
        self.form, self.slots, self.forgives, self.most = form, slots, forgives, most or slots
        self.action_space = spaces.Discrete(slots + passes)
        table = {
            "lots": spaces.Box(-np.inf, np.inf, (slots, 2)),
            "clock": spaces.Box(0, np.inf, (1,)),
            "action_mask": spaces.MultiBinary(slots + passes),
        }
        self.observation_space = {
            "table": spaces.Dict(table),
            "flagged": spaces.Dict(table | {"lots_mask": spaces.MultiBinary(slots)}),
            "sequence": spaces.Sequence(ROW, stack=True),
            "records": spaces.Sequence(
                spaces.Dict(price=spaces.Box(-np.inf, np.inf, ()), kind=spaces.Discrete(3, start=1))
            ),
            "graph": spaces.Graph(ROW, spaces.Box(0, 1, (1,))),
        }[form]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(2, self.most + 1)
        self.lots = np.stack([self.np_random.uniform(900, 1100, count), self.np_random.integers(1, 4, count)], 1)
        self.lots = self.lots.astype(np.float32)
        self.rows = self.np_random.permutation(self.slots)[:count] if self.is_table else None
        self.steps = 0
        return self.observe(), {}

    @property
    def is_table(self):
        return self.form in ("table", "flagged")

    def observe(self):
        count = len(self.lots)
        if self.form == "sequence":
            return self.lots.copy()
        if self.form == "records":
            return tuple({"price": np.array(price), "kind": int(kind)} for price, kind in self.lots)
        if self.form == "graph":
            links = np.stack([np.arange(count - 1), np.arange(1, count)], 1)
            return spaces.GraphInstance(self.lots.copy(), self.lots[1:, 1:] / 3, links)
        present = np.isin(np.arange(self.slots), self.rows).astype(np.int8)
        table = np.full((self.slots, 2), 7.0 * self.steps if self.form == "flagged" else 0, np.float32)
        table[self.rows] = self.lots
        mask = np.append(present, np.ones(self.action_space.n - self.slots, np.int8))
        seen = {"lots": table, "clock": np.array([self.steps], np.float32), "action_mask": mask}
        return seen | ({"lots_mask": present} if self.form == "flagged" else {})

    def step(self, action):
        self.steps += 1
        if action >= self.slots or (self.forgives and action >= len(self.lots)):
            return self.observe(), 0.0, False, self.steps >= 8, {}
        lot = list(self.rows).index(action) if self.is_table else action
        reward = float(self.lots[lot, 0] == self.lots[:, 0].max())
        self.lots = np.delete(self.lots, lot, 0)
        self.rows = np.delete(self.rows, lot) if self.is_table else None
        return self.observe(), reward, not len(self.lots), self.steps >= 8, {}


def dearest(observation):
    """The best policy of `Auction`, in any form."""
    if isinstance(observation, dict):
        return int(np.argmax(observation["lots"][:, 0] * observation["action_mask"][: len(observation["lots"])]))
    if isinstance(observation, spaces.GraphInstance):
        assert observation.edge_links.tolist() == [[row, row + 1] for row in range(len(observation.nodes) - 1)]
        return int(observation.nodes[:, 0].argmax())
    return int(np.argmax([lot["price"] if isinstance(lot, dict) else lot[0] for lot in observation]))


class Signpost(gym.Env):
    """The nodes form a random ring. Pick the one that the marked node's edge points to, which only the edges show."""

    observation_space = spaces.Graph(spaces.Discrete(2), None)
    action_space = spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        ring = self.np_random.permutation(5)
        self.answer = ring[1]
        self.graph = spaces.GraphInstance(np.eye(5, dtype=int)[ring[0]], None, np.stack([ring, np.roll(ring, -1)], 1))
        return self.graph, {}

    def step(self, action):
        return self.graph, float(action == self.answer), True, False, {}


class Centre(gym.Env):
    """Move to the mean of some points. The action is continuous, and picks nothing."""

    observation_space = spaces.Sequence(spaces.Box(-1, 1, (1,)), stack=True)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.points = self.np_random.uniform(-1, 1, (self.np_random.integers(1, 5), 1)).astype(np.float32)
        return self.points, {}

    def step(self, action):
        return self.points, -abs(float(action[0] - self.points.mean())), True, False, {}


class Auctions(gym.Env):
    """A team in which each agent has an auction of its own."""

    def __init__(self, **options):
        self.envs = [Auction(**options) for _ in range(2)]
        self.observation_space = spaces.Tuple(env.observation_space for env in self.envs)
        self.action_space = spaces.Tuple(env.action_space for env in self.envs)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return tuple(env.reset(seed=int(self.np_random.integers(2**31)))[0] for env in self.envs), {}

    def step(self, actions):
        seen, rewards, ended, timed_out, _ = zip(*(env.step(action) for env, action in zip(self.envs, actions)))
        return seen, list(rewards), any(ended), any(timed_out), {}


class Scorer(nn.Module):
    """Gives each row its features, and pools them. It records the shapes and the last inputs that it got."""

    by_key = True

    def __init__(self, shapes, key="lots"):
        super().__init__()
        Scorer.shapes = shapes
        self.key = key
        self.layer = nn.Linear(shapes[key][1], 8)

    def forward(self, inputs):
        rows = self.layer(inputs[self.key]).relu()
        present = inputs[f"{self.key}_mask"][..., None]
        return (rows * present).sum(1) / present.sum(1).clamp(min=1), rows


class Camera(gym.Env):
    """Say which half of the picture is lit. The other keys are there to be read."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (16, 16, 3), np.uint8),
        arm=spaces.Dict(joints=spaces.Box(-9, 9, (2, 3)), tool=spaces.Discrete(4, start=2)),
    )
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        camera = np.zeros((16, 16, 3), np.uint8)
        camera[:, 8 * self.side : 8 * self.side + 8] = 255
        self.seen = {"camera": camera, "arm": {"joints": np.arange(6, dtype="f").reshape(2, 3), "tool": 5}}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.side), True, False, {}


def backbone():
    return nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.BatchNorm2d(2), nn.Flatten())


class Pretrained(nn.Module):
    """Loads its backbone from backbone.pt, and counts how often it is built."""

    by_key = True
    pretrained = True
    builds = 0

    def __init__(self, shapes, frozen=False):
        super().__init__()
        Pretrained.builds += 1
        self.backbone = backbone()
        self.backbone.load_state_dict(torch.load("backbone.pt"))
        self.backbone.requires_grad_(not frozen)
        self.tool = nn.Embedding(4, 2)

    def forward(self, inputs):
        return torch.cat([self.backbone(inputs["camera"]), self.tool(inputs["arm.tool"])], dim=1)
