"""Builds the factories of a run's training envs and evaluation envs from its settings."""

from dataclasses import replace

from rltrain.config.keys import merged
from rltrain.config.settings import RunSettings
from rltrain.envs.catalog import CLASSIC_GAMES, HANABI
from rltrain.envs.factory import EnvFactory
from rltrain.envs.given import given_env
from rltrain.envs.scripts.script import Script
from rltrain.envs.wrappers.stack import stack_for
from rltrain.progress import DEFAULT_STEP_CAP
from rltrain.runtime.ranks import Ranks
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import Spaces
from rltrain.trust.secrets import revealed


def env_factory(
    settings: RunSettings, stored_spaces: Spaces | None = None, rank: int = 0, device: str = "cpu"
) -> EnvFactory:
    env = settings.env
    revealed(settings.eval.kwargs, "eval.kwargs")  # so that the same values are masked before and after a resume
    requests = settings.algorithm().env_requests()
    requests["info_keys"] = tuple(dict.fromkeys([*requests.get("info_keys", ()), *settings.constraints]))
    return EnvFactory(
        env.id,
        revealed(env.kwargs, "env.kwargs"),
        stack_for("train", revealed(settings.wrappers, "wrappers")),
        max_episode_steps=env.max_episode_steps,
        num_agents=env.num_agents,
        ignore_keys=tuple(env.ignore_keys),
        observation_kind=env.observation_kind,
        action_bound=env.action_bound,
        convolves=settings.network.encoder.endswith("_cnn"),
        encoder=settings.network.encoder,
        picks=settings.network.picks,
        max_entities=env.max_entities,
        max_edges=env.max_edges,
        stored_spaces=stored_spaces and stored_spaces.by_seat,
        has_opponents=bool(env.opponents) or (env.id.startswith(CLASSIC_GAMES) and not stored_spaces),
        seed=derive_seed(settings.seed, "construction", rank),
        env_index=rank,
        num_ranks=Ranks.from_environment().count,
        episode_info=settings.reductions,
        cost_keys=tuple(settings.constraints),
        reseed_every=1 if env.id.startswith(HANABI) else env.reseed_every,
        replay_actions=env.replay_actions,
        is_hardware=not env.replay_actions,
        has_evaluation=settings.eval.episodes > 0,
        device=device,
        is_filmed=settings.eval.video and not settings.eval.episodes and rank == 0,
        given=given_env(env.id),
        **requests,
    )


def evaluation_factory(
    settings: RunSettings, spaces: Spaces | None, device: str = "cpu", script: Script | None = None
) -> EnvFactory:
    """Return the factory of the envs that evaluate a policy with these `spaces`. Their episodes are sure to end."""
    factory = env_factory(settings, spaces, device=device)
    factory = replace(
        factory.for_copy(settings.env.num_envs or 1),  # its copies are numbered after training's
        kwargs=merged(revealed(settings.env.kwargs, "env.kwargs"), revealed(settings.eval.kwargs, "eval.kwargs")),
        wrappers=revealed(stack_for("eval", settings.wrappers), "wrappers"),
        seed=derive_seed(settings.eval.seed, "evaluation"),
        scenarios=tuple(settings.eval.options or ()),
        script=script,
        info_keys=(),
        records_goals=False,
        replay_actions=False,
        evaluating=True,
        is_filmed=settings.eval.video,
    )
    limit = None if settings.env.backend == "batched" else factory.time_limit()
    max_steps = settings.eval.max_steps
    if limit and (max_steps is None or max_steps >= limit):
        return factory
    return replace(factory, step_cap=max_steps or DEFAULT_STEP_CAP)
