"""`rltrain check env=...`"""

import math
from contextlib import closing
from typing import Any

import numpy as np
from rich.text import Text

from rltrain.config.compose import compose
from rltrain.engine.devices import choose_device
from rltrain.envs import checks
from rltrain.envs.backends.choice import choose_source
from rltrain.envs.source import EnvSource
from rltrain.errors import InputError, RunError
from rltrain.system.terminal import say, score, show, table
from rltrain.training.env_setup import env_factory
from rltrain.training.measures import episode_metrics
from rltrain.training.plan import fitting_algorithms

BATCH_SIZE = 16
_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def run(arguments: list[str]) -> int:
    if not any(each.lstrip("+").startswith(("env=", "env.id=", "experiment=")) for each in arguments):
        raise InputError("check needs an env: rltrain check env=NAME, or env=module:Class")
    settings = compose(arguments).settings
    factory = env_factory(settings, device=str(choose_device(settings.device)))
    backend = "batched" if settings.env.backend == "batched" else "auto"
    try:
        source = choose_source(backend, factory, settings.env.num_envs or BATCH_SIZE, 1, math.inf)
        spaces = source.spaces
        say(f"{settings.env.id}: {spaces.describe()}" + ", with action masks" * spaces.masked)
        findings, random_run, pace = _check(source)
    except RunError as error:
        raise InputError(str(error)) from error
    show(
        table(
            ["check", "result", ""],
            [[topic, Text(verdict, _STYLES[verdict]), text] for topic, verdict, text in findings],
        )
    )

    returns = [np.mean(episode.returns) for episode in random_run.episodes]
    result = f"return {score(np.mean(returns))} ± {score(np.std(returns))}" if returns else "no episode ended"
    say(f"\nspeed          {random_run.steps / random_run.seconds:,.0f} steps/s {pace}")
    if (success_rate := episode_metrics("", random_run.episodes, spaces).get("/success_rate")) is not None:
        result += f", success_rate {score(success_rate)}"
    say(f"random policy  {result}")
    say(f"algorithms     {', '.join(fitting_algorithms(spaces))}")
    return 2 if any(finding.verdict == "failed" for finding in findings) else 0


def _check(source: EnvSource) -> tuple[list[checks.Finding], checks.RandomRun, str]:
    """The last says what its speed is that of."""
    if source.backend != "batched":
        return *checks.check_copy(source.factory, source.spaces), "for one copy"
    from rltrain.envs.batched.checks import check_simulator

    say(f"batched: {source.note}")
    envs: Any = source.build(source.factory.num_envs)
    with closing(envs):
        return *check_simulator(envs), f"over {envs.num_envs} envs"
