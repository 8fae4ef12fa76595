"""`rltrain check env=...` and `rltrain check algo=...`"""

from contextlib import closing
from typing import Any

import numpy as np
from rich.text import Text

from rltrain.config.compose import compose, composed
from rltrain.config.request import Request
from rltrain.config.settings import RunSettings
from rltrain.envs import checks
from rltrain.envs.backends.choice import choose_source
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.payoffs import find_payoffs
from rltrain.envs.source import EnvSource
from rltrain.errors import InputError, RunError
from rltrain.evaluation.measures import episode_metrics
from rltrain.runtime.devices import choose_device
from rltrain.setup.env_setup import env_factory
from rltrain.setup.plan import fitting_algorithms
from rltrain.system.terminal import say, score, show, table

BATCH_SIZE = 16
TRIAL_ENVS = ("CartPole", "Pendulum", "simple_spread")
_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def run(arguments: list[str]) -> int:
    try:
        with composed(arguments) as request:
            return _check_request(request, arguments)
    except RunError as error:  # it is a fault of what is being checked
        raise InputError(str(error)) from error


def _check_request(request: Request, arguments: list[str]) -> int:
    names_env = "env.id" in request.explicit_keys
    settings = request.settings
    names_algorithm = "algo.name" in request.explicit_keys or settings.has_own_algorithm or settings.network.is_custom
    if not names_env and not names_algorithm:
        raise InputError(
            "check needs an env or an algorithm: rltrain check env=module:Class, or algo=ppo algo.kind=module:Class"
        )
    exit_code = _check_env(settings) if names_env else 0
    if exit_code or not names_algorithm:
        return exit_code
    if names_env:
        say("")
    return _check_algorithm(request if names_env else _on_a_fitting_env(arguments))


def _on_a_fitting_env(arguments: list[str]) -> Request:
    for name in TRIAL_ENVS:
        request = compose([*arguments, f"env={name}"])
        if not request.settings.algorithm().incompatibility(probe_spaces(env_factory(request.settings))):
            return request
    raise InputError(f"the algorithm fits none of {', '.join(TRIAL_ENVS)}. Name a suitable env with env=.")


def _check_algorithm(request: Request) -> int:
    from rltrain.training.algorithm_checks import check_algorithm, shrink

    request = shrink(request)
    settings = request.settings
    compiling = " Compiling may take a minute." if settings.compile else ""
    say(f"{settings.algorithm_name} on {settings.env.id}, at a small size.{compiling}")
    return _show(check_algorithm(request))


def _show(findings: list[checks.Finding]) -> int:
    """Print the findings, and return the exit code."""
    rows = [[topic, Text(verdict, _STYLES[verdict]), text] for topic, verdict, text in findings]
    show(table(["check", "result", ""], rows))
    return 2 if any(finding.verdict == "failed" for finding in findings) else 0


def _check_env(settings: RunSettings) -> int:
    factory = env_factory(settings, device=str(choose_device(settings.device)))
    backend = "batched" if settings.env.backend == "batched" else "auto"
    source = choose_source(backend, factory, settings.env.num_envs or BATCH_SIZE, 1, settings.env.timeout_seconds)
    spaces = source.spaces
    say(f"{settings.env.id}: {spaces.describe()}" + (", with action masks" if spaces.masked else ""))
    findings, random_run, speed_scope = _check_source(source)
    exit_code = _show(findings)

    returns = [np.mean(episode.returns) for episode in random_run.episodes]
    result = f"return {score(np.mean(returns))} ± {score(np.std(returns))}" if returns else "no episode ended"
    payoffs = (
        find_payoffs(source.factory, spaces)
        if spaces.by_seat.num_agents > 1 and source.backend != "batched" and not exit_code
        else None
    )
    if returns and (spaces.seats or payoffs == "zero-sum"):
        by_seat = zip(spaces.by_seat.agents, np.mean([episode.returns for episode in random_run.episodes], axis=0))
        result = "return " + ", ".join(f"{score(mean)} as {seat}" for seat, mean in by_seat)
    say(f"\nspeed          {random_run.steps / random_run.seconds:,.0f} steps/s {speed_scope}")
    if (success_rate := episode_metrics("", random_run.episodes, spaces).get("/success_rate")) is not None:
        result += f", success_rate {score(success_rate)}"
    say(f"random policy  {result}")
    if payoffs == "zero-sum" and not spaces.seats:
        say("game           zero-sum, so its agents are no team. Train it with env.opponents=self")
        spaces = spaces.as_game()
    elif payoffs and spaces.seats:
        say(f"game           {payoffs}. One network plays every seat, so if seats differ, let the observation show it")
    fitting = fitting_algorithms(spaces)
    say(f"algorithms     {', '.join(fitting)}")
    say(f"start with     {_advice(source, fitting, is_game=bool(spaces.seats))}")
    return exit_code


def _advice(source: EnvSource, fitting: list[str], is_game: bool) -> str:
    """Return the choice of the manual's page "Which algorithm?"."""
    if is_game:
        return "algo=ppo, with preset=board if players take turns and nothing is hidden"
    if "mappo" in fitting:
        return "algo=mappo"
    if source.backend == "batched":
        return "algo=ppo preset=batched"
    from_replay = next((name for name in ("flashsac", "dqn") if name in fitting), None)
    if not from_replay or source.spaces.picks:
        return "algo=ppo"
    return f"algo=ppo, or algo={from_replay} if env steps are scarce or slower than about 1,000 a second"


def _check_source(source: EnvSource) -> tuple[list[checks.Finding], checks.RandomRun, str]:
    """Return the findings, the random policy's run, and a phrase that says how many envs its speed covers."""
    if source.backend != "batched":
        return *checks.check_copy(source.factory, source.spaces.by_seat), "for one copy"
    from rltrain.envs.batched.checks import check_simulator

    say(f"batched: {source.note}")
    envs: Any = source.build(source.factory.num_envs)
    with closing(envs):
        return *check_simulator(envs), f"over {envs.num_envs} envs"
