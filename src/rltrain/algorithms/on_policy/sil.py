"""Self-imitation learning (Oh et al. 2018): A2C, with the further updates of extensions/self_imitation.py."""

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.self_imitation import SelfImitation, SILKeys
from rltrain.algorithms.on_policy.a2c import A2C, A2CSettings
from rltrain.schema import NonNegative


class SILSettings(SILKeys, A2CSettings):
    entropy_coef: NonNegative = 0.01

    takes = "any actions; one agent"


class SIL(A2C):
    settings: SILSettings

    def __init__(self, settings: SILSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.extensions.extra_updates.append(SelfImitation(self))
