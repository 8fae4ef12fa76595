"""Which observations are sets, when the action picks from one, and how a Sequence or a Graph is stored."""

import json

import gymnasium as gym
import numpy as np
import pytest
from entity_envs import Auction
from gymnasium import spaces

from rltrain.envs.building.description import as_batch, probe_spaces
from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces
from rltrain.spaces.resizing import sized_like
from rltrain.spaces.serialization import spaces_from_json, spaces_to_json


def described(env="entity_envs:Auction", kwargs=None, **keys):
    return probe_spaces(EnvFactory(env, kwargs or {}, **{"encoder": "auto", "picks": "auto"} | keys))


class Sampled(gym.Env):
    action_space = spaces.Discrete(5)

    def __init__(self, parts):
        self.observation_space = spaces.Dict(parts | {"action_mask": spaces.MultiBinary(5)})

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}


def box(*shape, dtype=np.float32):
    return spaces.Box(0, 2, shape, dtype)


@pytest.mark.parametrize(
    ("parts", "keys", "picks"),
    [
        ({"jobs": box(5, 3), "clock": box(2)}, {}, "observation.jobs"),
        ({"jobs": box(5, 3), "jobs_mask": box(5)}, {}, "observation.jobs"),
        ({"jobs": box(4, 3)}, {}, None),
        ({"board": box(5, 4, dtype=np.int8)}, {}, None),
        ({"jobs": box(5, 3), "visited": box(5)}, {}, None),
        ({"jobs": box(5, 3), "map": box(2, 2)}, {}, None),
        ({"jobs": box(5, 3), "map": box(2, 2)}, {"encoder": "attention"}, "observation.jobs"),
        ({"jobs": box(5, 3)}, {"encoder": "mlp"}, None),
        ({"jobs": box(5, 3)}, {"encoder": "mine:Encoder"}, None),
        ({"jobs": box(5, 3)}, {"picks": "none"}, None),
        ({"jobs": box(5, 3)}, {"observation_kind": "vector"}, None),
    ],
)
def test_auto_picks_from_a_table_only_where_its_order_can_be_ignored(parts, keys, picks):
    found = described(f"{__name__}:Sampled", {"parts": parts}, **keys)
    assert found.picks == picks and bool(found.sets) == bool(picks)


@pytest.mark.parametrize("form", ["sequence", "records", "graph"])
def test_auto_picks_from_a_sequence_only_if_the_env_refuses_other_actions(form):
    found = described(kwargs={"form": form})
    assert (found.picks, found.max_entities) == ("observation", 5)
    assert described(kwargs={"form": form, "forgives": True}, max_entities=5).picks is None
    with pytest.raises(InputError, match=r"or network.picks=observation if"):
        described(kwargs={"form": form}, is_hardware=True)


class MaskedAuction(Auction):
    def __init__(self, honest):
        super().__init__("sequence", forgives=True)
        self.honest = honest

    def action_masks(self):
        return np.arange(5) < (len(self.lots) if self.honest else 4)


@pytest.mark.parametrize("honest", [True, False])
def test_auto_picks_from_a_sequence_whose_mask_allows_only_its_elements(honest):
    assert bool(described(f"{__name__}:MaskedAuction", {"honest": honest}, max_entities=5).picks) == honest


def test_padding_is_masked_and_the_actions_after_it_are_not():
    found = described(kwargs={"form": "sequence", "passes": 1}, picks="observation", max_entities=5)
    batch = as_batch(found, [np.array([[3, 4], [5, 6]])], [{}])
    assert batch["observation"].flatten().tolist() == [1, 3, 4, 1, 5, 6] + [0] * 9
    assert batch["mask"].flatten().tolist() == [True, True, False, False, False, True]


ELEMENT = spaces.Dict(at=box(2, 2), kind=spaces.Discrete(3, start=-1), flags=spaces.MultiDiscrete([2, 3]))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Sequence(ELEMENT),
        spaces.Sequence(ELEMENT, stack=True),
        spaces.Graph(box(3), spaces.Discrete(4)),
        spaces.Graph(spaces.Discrete(4), None),
    ],
    ids=["sequence", "stacked", "graph", "no edges"],
)
def test_a_stored_space_comes_back_as_it_was(space):
    edges = 100 if getattr(space, "edge_space", None) else 0
    original = Spaces("single", ("a",), (space,), (spaces.Discrete(2),), max_entities=40, max_edges=edges)
    stored = spaces_from_json(json.loads(json.dumps(spaces_to_json(original))))
    assert stored.observation_spaces == (space,) and stored.misfit(original) is None


class Unlinked(gym.Env):
    observation_space = spaces.Graph(spaces.Discrete(2), None)
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        return spaces.GraphInstance(np.zeros(3, int), None, None), {}

    def step(self, action):
        return spaces.GraphInstance(np.zeros(3, int), None, np.array([[2, 1]])), 0.0, False, False, {}


def test_a_graph_that_begins_without_edges_has_room_for_them():
    found = described(f"{__name__}:Unlinked", max_entities=3)
    assert (
        as_batch(found, [Unlinked().step(0)[0]], [{}])["observation.edges"].flatten().tolist() == [1, 2, 1] + [0] * 24
    )
    assert described(f"{__name__}:Unlinked", max_entities=3, max_edges=0).sets[0].edges is None


@pytest.mark.parametrize("stack", [False, True])
def test_an_elements_arrays_are_stored_side_by_side(stack):
    found = Spaces("single", ("a",), (spaces.Sequence(ELEMENT, stack=stack),), (spaces.Discrete(2),), max_entities=2)
    element = {"at": np.array([[0.5, 1], [1.5, 2]]), "kind": -1, "flags": np.array([1, 2])}
    value = {key: np.array([part]) for key, part in element.items()} if stack else (element,)
    assert as_batch(found, [value], [{}])["observation"].flatten().tolist() == [1, 0.5, 1, 1.5, 2, 1, 2, 0] + [0] * 8


@pytest.mark.parametrize(
    ("form", "value", "message"),
    [
        ("sequence", np.zeros((2, 3)), "does not fit its space"),
        ("sequence", np.zeros(4), "does not fit its space"),
        ("sequence", np.zeros((6, 2)), "has 6 entities, but env.max_entities is 5"),
        ("records", [{"price": 1.0, "kind": 0}], "outside its space"),
        ("graph", np.zeros((2, 2)), "does not fit its space"),
        ("graph", spaces.GraphInstance(np.zeros((2, 2)), np.zeros((1, 1)), np.array([[0, 2]])), "does not exist"),
        ("graph", spaces.GraphInstance(np.zeros((2, 2)), np.zeros((2, 1)), np.array([[0, 1]])), "does not fit"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(form, value, message):
    with pytest.raises(InputError, match=message):
        as_batch(described(kwargs={"form": form}), [value], [{}])


@pytest.mark.parametrize("form", ["flagged", "graph"])
def test_only_the_number_of_entities_may_differ(form):
    small, large = (described(kwargs={"form": form, "slots": slots}) for slots in (5, 9))
    assert large.misfit(small) and large.misfit(sized_like(small, large)) is None
    passing = described(kwargs={"form": form, "passes": 1}, picks=small.picks, max_entities=small.max_entities or None)
    assert "action" in passing.misfit(sized_like(small, passing))
