"""What an algorithm builds its networks from."""

from dataclasses import dataclass

from rltrain.errors import InputError
from rltrain.networks.custom_encoder import CustomEncoder
from rltrain.networks.encoders import NATURE_MIN_SIDE, Encoder
from rltrain.networks.inputs import Inputs, Keys, ObservationNormalizer
from rltrain.networks.layers import MLP, Nonlinearity
from rltrain.networks.settings import NetworkSettings
from rltrain.spaces.agents import Spaces


def choose_encoder(name: str, spaces: Spaces) -> str:
    """Resolve `auto`, and refuse a CNN that does not fit the observations."""
    side = min((min(part.shape[1:]) for part in spaces.images), default=0)
    if name == "auto":
        return "nature_cnn" if side >= NATURE_MIN_SIDE else "impala_cnn" if side >= 16 else "mlp"
    if name in ("nature_cnn", "impala_cnn") and not side:
        raise InputError(
            f"network {name} needs images or grids, but this env has {spaces.describe()}. "
            "Use network=mlp, or say which array is one with env.observation_kind."
        )
    if name == "nature_cnn" and side < NATURE_MIN_SIDE:
        raise InputError(
            f"nature_cnn needs images of {NATURE_MIN_SIDE} pixels a side, not {side}. Use network=impala_cnn."
        )
    return name


@dataclass(frozen=True)
class Networks:
    """A `gain` asks for orthogonal weights; without one they are torch's default."""

    spaces: Spaces
    settings: NetworkSettings
    normalizer: ObservationNormalizer

    @property
    def hidden(self) -> list[int]:
        assert self.settings.hidden is not None
        return self.settings.hidden

    def nonlinearity(self) -> Nonlinearity:
        assert self.settings.activation is not None
        return Nonlinearity(self.settings.activation, self.settings.layer_norm)

    def encoder(self, copies: int = 1, gain: float | None = None, keys: Keys = None) -> Encoder | CustomEncoder:
        inputs = Inputs(self.spaces, self.normalizer, keys)
        if self.settings.is_custom:
            return CustomEncoder(inputs, self.settings, copies)
        return Encoder(inputs, self.settings, copies, gain)

    def mlp(self, inputs: int, outputs: int | None = None, copies: int = 1, gain: float | None = None) -> MLP:
        return MLP(inputs, self.hidden, self.nonlinearity(), outputs, copies, gain)
