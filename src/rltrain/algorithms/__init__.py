"""The algorithms, to build your own on. A file `name.py` holds a class `NAME`, which `algo.kind: name` selects.

The names in `__all__` are public. Each is imported when it is first used, so a run loads only its own.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.algorithms.a2c import A2C, A2CSettings
    from rltrain.algorithms.bc import BC, BCSettings
    from rltrain.algorithms.crossq import CrossQ, CrossQSettings
    from rltrain.algorithms.dqn import DQN, DQNSettings
    from rltrain.algorithms.gail import GAIL, GAILSettings
    from rltrain.algorithms.iql import IQL, IQLSettings
    from rltrain.algorithms.off_policy import OffPolicy, OffPolicySettings
    from rltrain.algorithms.on_policy import OnPolicy, OnPolicySettings
    from rltrain.algorithms.ppo import PPO, PPOSettings
    from rltrain.algorithms.pqn import PQN, PQNSettings
    from rltrain.algorithms.qmix import QMIX, QMIXSettings
    from rltrain.algorithms.qrdqn import QRDQN, QRDQNSettings
    from rltrain.algorithms.sac import SAC, SACSettings
    from rltrain.algorithms.seac import SEAC, SEACSettings
    from rltrain.algorithms.sil import SIL, SILSettings
    from rltrain.algorithms.td3 import TD3, TD3Settings
    from rltrain.algorithms.td7 import TD7, TD7Settings
    from rltrain.algorithms.tqc import TQC, TQCSettings
    from rltrain.algorithms.vdn import VDN, VDNSettings

__all__ = [
    "A2C",
    "BC",
    "DQN",
    "GAIL",
    "IQL",
    "PPO",
    "PQN",
    "QMIX",
    "QRDQN",
    "SAC",
    "SEAC",
    "SIL",
    "TD3",
    "TD7",
    "TQC",
    "VDN",
    "A2CSettings",
    "BCSettings",
    "CrossQ",
    "CrossQSettings",
    "DQNSettings",
    "GAILSettings",
    "IQLSettings",
    "OffPolicy",
    "OffPolicySettings",
    "OnPolicy",
    "OnPolicySettings",
    "PPOSettings",
    "PQNSettings",
    "QMIXSettings",
    "QRDQNSettings",
    "SACSettings",
    "SEACSettings",
    "SILSettings",
    "TD3Settings",
    "TD7Settings",
    "TQCSettings",
    "VDNSettings",
]

_BASES = {"OnPolicy": "on_policy", "OffPolicy": "off_policy"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    algorithm = name.removesuffix("Settings")
    return getattr(importlib.import_module(f"{__name__}.{_BASES.get(algorithm, algorithm.lower())}"), name)
