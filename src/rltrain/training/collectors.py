"""Opens a run's teacher or opponents, and builds the collector that suits the run."""

import logging

from rltrain.algorithms.base import Algorithm
from rltrain.collection.collector import Collector
from rltrain.collection.cost_collector import CostCollector, TaughtCostCollector
from rltrain.collection.offline_collector import OfflineCollector
from rltrain.collection.taught_collector import TaughtCollector
from rltrain.collection.teachers import ScriptedTeacher, Teacher, TrainedTeacher, teacher_misfit
from rltrain.config.settings import PAST, SELF, RunSettings
from rltrain.envs.scripts.script import Script
from rltrain.envs.vector import VectorEnv
from rltrain.envs.wrappers.stack import env_side, stack_for
from rltrain.errors import InputError
from rltrain.games.collector import GameCollector
from rltrain.games.opponents import Opponents
from rltrain.games.players import LearningPlayer, player_for
from rltrain.policies.named import is_folder, open_policy, policy_names
from rltrain.seeding import derive_seed
from rltrain.setup.plan import Plan

log = logging.getLogger("rltrain")


def teacher_script(settings: RunSettings) -> Script | None:
    """Return the run's teacher if it is scripted. The envs are then built with it."""
    text = settings.algorithm().teacher_name()
    if text is None or is_folder(text):
        return None
    policy = open_policy(text, "cpu")
    if notice := policy.wrapper_notice(settings):
        log.warning("%s", notice)
    return policy.script


def opponent_scripts(settings: RunSettings) -> tuple[Script, ...]:
    """Return a game's scripted opponents, which its envs are built with."""
    policies = (open_policy(text, "cpu") for text in _fixed_opponents(settings) if not is_folder(text))
    return tuple(policy.script for policy in policies if policy.script)


def _fixed_opponents(settings: RunSettings) -> list[str]:
    return [text for text in settings.env.opponents if text not in (SELF, PAST)]


def build_collector(plan: Plan, algorithm: Algorithm, envs: VectorEnv, seed: int) -> Collector:
    if plan.spaces.seats:
        texts = _fixed_opponents(plan.settings)
        fixed = {
            name: player_for(
                open_policy(text, str(plan.device)), plan.settings, plan.spaces, plan.source.factory.players
            )
            for name, text in zip(policy_names(texts), texts)
        }
        player = LearningPlayer(algorithm, envs.num_envs * (1 if envs.spaces.takes_turns else envs.spaces.num_agents))
        return GameCollector(Opponents(plan.settings, player, fixed, derive_seed(seed, "opponents")), envs, seed)
    teacher = None if (text := plan.algo.teacher_name()) is None else _open_teacher(text, plan, envs)
    if plan.settings.constraints:
        total_steps = plan.settings.total_steps
        if teacher:
            return TaughtCostCollector(algorithm, envs, seed, teacher, total_steps=total_steps)
        return CostCollector(algorithm, envs, seed, algorithm.context.compiler, total_steps)
    if teacher:
        return TaughtCollector(algorithm, envs, seed, teacher)
    return (OfflineCollector if plan.algo.is_offline else Collector)(algorithm, envs, seed, algorithm.context.compiler)


def _open_teacher(text: str, plan: Plan, envs: VectorEnv) -> Teacher:
    if plan.source.factory.script:
        return ScriptedTeacher(envs)
    if (trained := open_policy(text, str(plan.device)).trained) is None:
        return Teacher(plan.spaces)
    if misfit := teacher_misfit(trained.algorithm.spaces, plan.spaces):
        raise InputError(
            f"algo.teacher={text} does not fit this env: {misfit}. "
            "To hide keys from the student alone, list those that it may read in network.actor_keys."
        )
    # A user's wrapper may change what the same numbers mean.
    own, others = (env_side(stack_for("train", each.wrappers)) for each in (trained.settings, plan.settings))
    for name, options in own.items():
        if name not in ("frame_stack", "clip_reward", "life_loss") and others.get(name) != options:
            raise InputError(
                f"algo.teacher={text} was trained within wrappers.{name}={options}. Give this run the same."
            )
    return TrainedTeacher(trained.algorithm, trained.deterministic)
