"""`rltrain check env=...`"""

import numpy as np
from rich.text import Text

from rltrain.config.compose import compose
from rltrain.envs import checks
from rltrain.errors import InputError, RunError
from rltrain.system.terminal import say, score, show, table
from rltrain.training.plan import env_factory, fitting_algorithms

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def run(arguments: list[str]) -> int:
    if not any(each.lstrip("+").startswith(("env=", "env.id=", "experiment=")) for each in arguments):
        raise InputError("check needs an env: rltrain check env=NAME, or env=module:Class")
    factory = env_factory(compose(arguments).settings)
    try:
        spaces = factory.spaces()
        say(f"{factory.id}: {spaces.describe()}" + ", with action masks" * spaces.masked)
        random_run = checks.run_randomly(factory, spaces)
        findings = [checks.check_api(factory), *checks.judge_run(random_run, spaces)]
        findings += [checks.check_seeding(factory, spaces), checks.check_resume(factory, spaces)]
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
    say(f"\nspeed          {random_run.steps / random_run.seconds:,.0f} steps/s for one copy")
    say(f"random policy  {result}")
    say(f"algorithms     {', '.join(fitting_algorithms(spaces))}")
    return 2 if any(finding.verdict == "failed" for finding in findings) else 0
