"""The shipped algorithms, which users may subclass.

The names in `__all__` are public. Each is imported when it is first used, so a run loads only its own algorithm.
"""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rltrain.algorithms.off_policy.base import OffPolicy as OffPolicy, OffPolicySettings as OffPolicySettings
    from rltrain.algorithms.off_policy.crossq import CrossQ as CrossQ, CrossQSettings as CrossQSettings
    from rltrain.algorithms.off_policy.dqn import DQN as DQN, DQNSettings as DQNSettings
    from rltrain.algorithms.off_policy.flashsac import FlashSAC as FlashSAC, FlashSACSettings as FlashSACSettings
    from rltrain.algorithms.off_policy.qmix import QMIX as QMIX, QMIXSettings as QMIXSettings
    from rltrain.algorithms.off_policy.qrdqn import QRDQN as QRDQN, QRDQNSettings as QRDQNSettings
    from rltrain.algorithms.off_policy.sac import SAC as SAC, SACSettings as SACSettings
    from rltrain.algorithms.off_policy.td3 import TD3 as TD3, TD3Settings as TD3Settings
    from rltrain.algorithms.off_policy.td7 import TD7 as TD7, TD7Settings as TD7Settings
    from rltrain.algorithms.off_policy.tqc import TQC as TQC, TQCSettings as TQCSettings
    from rltrain.algorithms.off_policy.vdn import VDN as VDN, VDNSettings as VDNSettings
    from rltrain.algorithms.offline.bc import BC as BC, BCSettings as BCSettings
    from rltrain.algorithms.offline.iql import IQL as IQL, IQLSettings as IQLSettings
    from rltrain.algorithms.offline.td3bc import TD3BC as TD3BC, TD3BCSettings as TD3BCSettings
    from rltrain.algorithms.on_policy.a2c import A2C as A2C, A2CSettings as A2CSettings
    from rltrain.algorithms.on_policy.base import OnPolicy as OnPolicy, OnPolicySettings as OnPolicySettings
    from rltrain.algorithms.on_policy.distill import Distill as Distill, DistillSettings as DistillSettings
    from rltrain.algorithms.on_policy.gail import GAIL as GAIL, GAILSettings as GAILSettings
    from rltrain.algorithms.on_policy.ppo import PPO as PPO, PPOSettings as PPOSettings
    from rltrain.algorithms.on_policy.pqn import PQN as PQN, PQNSettings as PQNSettings
    from rltrain.algorithms.on_policy.seac import SEAC as SEAC, SEACSettings as SEACSettings
    from rltrain.algorithms.on_policy.sil import SIL as SIL, SILSettings as SILSettings

_ON_POLICY = ("OnPolicy", "A2C", "Distill", "GAIL", "PPO", "PQN", "SEAC", "SIL")
_OFFLINE = ("BC", "IQL", "TD3BC")
_OFF_POLICY = ("OffPolicy", "CrossQ", "DQN", "FlashSAC", "QMIX", "QRDQN", "SAC", "TD3", "TD7", "TQC", "VDN")
__all__ = [name + suffix for name in (*_ON_POLICY, *_OFF_POLICY, *_OFFLINE) for suffix in ("", "Settings")]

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
