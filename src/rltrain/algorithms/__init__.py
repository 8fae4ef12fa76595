"""The shipped algorithms, which users may subclass.

The names in `__all__` are public. Each is imported when it is first used, so a run loads only its own algorithm.
"""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.algorithms.off_policy.base import OffPolicy, OffPolicySettings
    from rltrain.algorithms.off_policy.crossq import CrossQ, CrossQSettings
    from rltrain.algorithms.off_policy.dqn import DQN, DQNSettings
    from rltrain.algorithms.off_policy.qmix import QMIX, QMIXSettings
    from rltrain.algorithms.off_policy.qrdqn import QRDQN, QRDQNSettings
    from rltrain.algorithms.off_policy.sac import SAC, SACSettings
    from rltrain.algorithms.off_policy.td3 import TD3, TD3Settings
    from rltrain.algorithms.off_policy.td7 import TD7, TD7Settings
    from rltrain.algorithms.off_policy.tqc import TQC, TQCSettings
    from rltrain.algorithms.off_policy.vdn import VDN, VDNSettings
    from rltrain.algorithms.offline.bc import BC, BCSettings
    from rltrain.algorithms.offline.iql import IQL, IQLSettings
    from rltrain.algorithms.on_policy.a2c import A2C, A2CSettings
    from rltrain.algorithms.on_policy.base import OnPolicy, OnPolicySettings
    from rltrain.algorithms.on_policy.gail import GAIL, GAILSettings
    from rltrain.algorithms.on_policy.ppo import PPO, PPOSettings
    from rltrain.algorithms.on_policy.pqn import PQN, PQNSettings
    from rltrain.algorithms.on_policy.seac import SEAC, SEACSettings
    from rltrain.algorithms.on_policy.sil import SIL, SILSettings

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

FAMILIES = ("on_policy", "off_policy", "offline")
_BASES = {"OnPolicy": "on_policy.base", "OffPolicy": "off_policy.base"}


def module_of(kind: str) -> ModuleType | None:
    """Import the file of a shipped algorithm. It has the algorithm's name, and lies in one of the families' folders."""
    for family in FAMILIES if kind.isalnum() and kind != "base" else ():
        if importlib.util.find_spec(name := f"{__name__}.{family}.{kind}"):
            return importlib.import_module(name)
    return None


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    algorithm = name.removesuffix("Settings")
    if algorithm in _BASES:
        return getattr(importlib.import_module(f"{__name__}.{_BASES[algorithm]}"), name)
    return getattr(module_of(algorithm.lower()), name)
