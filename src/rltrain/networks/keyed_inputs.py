"""Gives a user's encoder the observation by its own keys and shapes, with its masks."""

from gymnasium.spaces import flatdim

from rltrain.errors import InputError
from rltrain.maths.trees import Tensors
from rltrain.networks.inputs import Inputs
from rltrain.spaces.nested import dotted
from rltrain.spaces.observations import MASK_KEY
from rltrain.spaces.sets import PRESENCE_SUFFIX


class KeyedInputs:
    """Reads [..., agents, *shape] for each key. Numbers are normalised, categories are indices, and masks are bools."""

    def __init__(self, inputs: Inputs) -> None:
        spaces = inputs.spaces
        if any(space != spaces.observation_spaces[0] for space in spaces.observation_spaces):
            raise InputError("an encoder with by_key = True needs agents that have the same observation space.")
        self.inputs = inputs
        self.flat = [encoder.part for encoder in inputs.joined.by_agent[0]]
        self.masks = {
            dotted(MASK_KEY, part.path): slot.mask_field
            for part, slot in spaces.actions[0].discrete_parts()
            if slot.mask_field in spaces.fields
        }

    def __call__(self, observation: Tensors) -> Tensors:
        inputs = self.inputs
        keyed = {}
        pieces = inputs.vector(observation).split([flatdim(part.space) for part in self.flat], -1) if self.flat else ()
        for part, values in zip(self.flat, pieces):
            if part.kind == "categorical":  # an absent agent has no category, and gets the first
                values = observation[part.field].long().clamp(min=0)
            keyed[part.key] = values.reshape(*values.shape[:-1], *part.space.shape)
        for name, part in inputs.images.items():
            image, scale = inputs.image(observation, name)
            keyed[part.key] = image * scale
        for name, entities in inputs.sets.items():
            key = entities.part.key
            keyed[key], keyed[key + PRESENCE_SUFFIX], _ = inputs.rows(observation, name)
            if entities.edges:
                keyed[f"{key}_edges"], keyed[f"{key}_edge_mask"], links = inputs.rows(observation, f"{name}_edges")
                assert links is not None
                keyed[f"{key}_edge_links"] = links.long()
        return keyed | {key: observation[field].flatten(-2) for key, field in self.masks.items()}
