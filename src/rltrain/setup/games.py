"""Settles the keys of a run whose env is a game, which shows only once the env is built."""

from collections.abc import Collection
from typing import Any

from rltrain.config.settings import PAST, RATING, SELF, RunSettings
from rltrain.envs.payoffs import find_payoffs
from rltrain.envs.source import EnvSource
from rltrain.errors import InputError

EVALUATION_GAMES = 200
# These replace the general defaults of the algorithms that have the key in the first column.
ALGORITHM_VALUES: dict[str, dict[str, Any]] = {
    # An entropy bonus gives self-play one smoothed equilibrium to converge to, where it would otherwise cycle.
    # As the bonus falls, that equilibrium nears the game's own (Sokota et al. 2023).
    "entropy_coef": {
        "algo.entropy_coef": 0.25,
        "algo.entropy_coef_schedule": "exponential",
        "algo.entropy_coef_final": 0.07,
        "network.hidden": [256, 256],
        "network.activation": "silu",
        "env.num_envs": 32,
    },
    # Self-play spirals in to that equilibrium only if the steps are small beside the bonus, so they shrink with it.
    "proximal_coef": {
        "algo.proximal_coef": 1.0,
        "algo.proximal_coef_schedule": "exponential",
        "algo.proximal_coef_final": 4.0,
        "algo.epochs": 2,
        "algo.recompute_advantage": False,
        "env.num_envs": 64,
    },
    "updates_per_step": {"env.num_envs": 16},
}


def values_for_game(settings: RunSettings, source: EnvSource, explicit_keys: Collection[str] | None) -> dict[str, Any]:
    """Return the keys to change. A run that begins now gives its `explicit_keys`, and gets a game's defaults."""
    if not source.spaces.seats:
        if settings.eval.opponents or settings.eval.metric == RATING:
            raise InputError(f"{settings.env.name} is not a game, so it has no opponents or ratings. {_remedy(source)}")
        return {}
    values: dict[str, Any] = {"env.opponents": settings.env.opponents or [SELF]}
    opponents = settings.eval.opponents
    if not opponents and settings.eval.episodes:
        payoffs = find_payoffs(source.factory, source.spaces)
        opponents = {"cooperative": [SELF], "general-sum": ["random", SELF]}.get(payoffs, ["random", PAST])
        values["eval.opponents"] = opponents
    if explicit_keys is None:
        return values
    defaults: dict[str, Any] = {"eval.episodes": EVALUATION_GAMES}
    if PAST in opponents and set(opponents) <= {"random", PAST} and settings.eval.episodes:
        defaults["eval.metric"] = RATING
    if settings.has_general_defaults:
        for key in filter(settings.algo.__contains__, ALGORITHM_VALUES):
            defaults |= ALGORITHM_VALUES[key]
        if source.spaces.images:  # the encoder's own layers suit it better
            defaults = {key: value for key, value in defaults.items() if not key.startswith("network.")}
        # A weight that the user gives stays as it is, unless they give a schedule too.
        weights = tuple(key for key in ("algo.entropy_coef", "algo.proximal_coef") if key in explicit_keys)
        defaults = {key: value for key, value in defaults.items() if not key.startswith(weights)}
    # init_from has given these the values of its own run.
    inherited = [f"network.{key}" for key in ("hidden", "activation") if getattr(settings.network, key) is not None]
    return values | {key: value for key, value in defaults.items() if key not in (*explicit_keys, *inherited)}


def _remedy(source: EnvSource) -> str:
    return (
        "Leave that key out."
        if source.spaces.num_agents == 1
        else "To make its agents compete, set env.opponents=self."
    )


def check_game(settings: RunSettings) -> None:
    """Refuse what needs more of a step than its observation and reward, or one fixed policy's steps."""
    algo = settings.algorithm()
    uses = {
        "constraints": settings.constraints,
        "algo.teacher": algo.teacher_name(),
        "an algorithm that reads the env's info": algo.env_requests().get("info_keys"),
    }
    if name := next(filter(uses.get, uses), None):
        raise InputError(f"{name} cannot be used in a game. To learn by playing against a policy, use env.opponents.")
    if getattr(algo, "gsde", False):
        raise InputError("gSDE holds each env's noise over many steps, but a game's seats share an env. Leave it out.")
    if settings.eval.metric == RATING and not settings.eval.episodes:
        raise InputError("a rating comes from evaluations, and eval.episodes=0 turns them off. Leave one of them out.")
