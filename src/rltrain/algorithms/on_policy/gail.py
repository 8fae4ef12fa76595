"""Generative adversarial imitation learning (Ho and Ermon 2016): PPO, with the reward of extensions/gail.py."""

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.gail import GAILKeys, GAILReward
from rltrain.algorithms.on_policy.ppo import PPO, PPOSettings


class GAILSettings(GAILKeys, PPOSettings):
    takes = "any actions; one agent or several; needs demonstrations"


class GAIL(PPO):
    settings: GAILSettings

    def __init__(self, settings: GAILSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.extensions.reward_transforms.append(GAILReward(self))
