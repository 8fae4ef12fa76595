"""What an algorithm builds its networks from."""

from dataclasses import dataclass

from rltrain.errors import InputError
from rltrain.maths.normalizers import ObservationNormalizer
from rltrain.networks.encoders import NATURE_MIN_SIDE, CustomEncoder, Encoder
from rltrain.networks.layers import MLP, Nonlinearity
from rltrain.networks.settings import NetworkSettings
from rltrain.spaces.agents import Spaces


def choose_encoder(name: str, spaces: Spaces) -> str:
    """Resolve `auto`, and refuse a CNN that does not fit the observations."""
    side = min((min(shape[1:]) for shape in spaces.image_shapes.values()), default=0)
    if name == "auto":
        return "nature_cnn" if side >= NATURE_MIN_SIDE else "impala_cnn" if side >= 16 else "mlp"
    if name in ("nature_cnn", "impala_cnn") and not side:
        raise InputError(f"network {name} needs images, but this env has {spaces.describe()}. Use network=mlp.")
    if name == "nature_cnn" and side < NATURE_MIN_SIDE:
        raise InputError(f"nature_cnn needs images of {NATURE_MIN_SIDE} pixels a side, not {side}. Use impala_cnn.")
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

    def encoder(self, copies: int = 1, gain: float | None = None) -> Encoder | CustomEncoder:
        if self.settings.is_custom:
            return CustomEncoder(self.spaces, self.settings, self.normalizer, copies)
        return Encoder(self.spaces, self.settings, self.normalizer, copies, gain)

    def mlp(self, inputs: int, outputs: int | None = None, copies: int = 1, gain: float | None = None) -> MLP:
        return MLP(inputs, self.hidden, self.nonlinearity(), outputs, copies, gain)
