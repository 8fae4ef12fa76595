"""Shows a run's banner, and its progress as a bar on a terminal or as plain lines in a pipe."""

import logging
import re
import time
from collections.abc import Iterable

from rich import progress as bars

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.settings import EpsilonGreedyKeys
from rltrain.config.settings import TRAINING_SCORE
from rltrain.data.replay.storage import Storage
from rltrain.envs.episode_info import SUCCESS_RATE
from rltrain.progress import Progress
from rltrain.runs.folder import RunFolder
from rltrain.setup.plan import Plan
from rltrain.system.terminal import console, duration, score

log = logging.getLogger("rltrain")

SECONDS_BETWEEN_LINES = 30
SECONDS_OF_SPEED = 300  # the speed is a mean over this time


def announce(
    plan: Plan,
    algorithm: Algorithm,
    folder: RunFolder,
    callbacks: Iterable[str],
    explicit_keys: Iterable[str],
    weights_origin: str,
) -> None:
    """Print the banner. `weights_origin` says where the first weights came from, if they are another run's."""
    settings = plan.settings
    context = algorithm.context
    network = plan.settings.network
    size = sum(optimizer.weights.numel() for optimizer in algorithm.optimizers)
    layers = [network.encoder, _describe_widths(plan), network.activation or ""]
    layers += [f"+ {network.memory.cell} {network.memory.size}"] if network.memory else []
    device = [str(plan.device), "1 thread" if plan.threads == 1 else f"{plan.threads} threads"]
    device.append("compiled" if settings.compile else "eager")
    if settings.precision != "float32":
        device.append(settings.precision)
    if context.compiler.enabled and context.compiler.captures:
        device.append("CUDA graphs")
    if context.ranks.count > 1:
        device.append(f"{context.ranks.count} ranks")
    budget = f"seed {settings.seed}, {settings.total_steps:,} {'gradient steps' if plan.algo.is_offline else 'steps'}"
    name = plan.algo.name + (f" ({extensions})" if (extensions := ", ".join(plan.algo.extensions())) else "")
    name = f"{plan.algo.kind}, with the keys of {name}" if settings.has_own_algorithm else name
    roles = {"the actor": network.actor_keys, "the critic": network.critic_keys}
    readers = [f"{role} only {', '.join(keys)}" for role, keys in roles.items() if isinstance(keys, list)]
    # An earlier run's config.yaml sets every key, and then no value comes from a preset.
    explicit = {"name", "kind"} | {key.split(".")[1] for key in explicit_keys if key.startswith("algo.")}
    preset = "settings from the given config" if settings.algo.keys() <= explicit else f"preset {settings.preset}"
    lines = {
        "algorithm": f"{name}, {preset}, {budget}",
        "env": f"{settings.env.id} × {plan.num_envs} ({settings.env.backend}), {plan.spaces.describe()}",
        "dataset": "" if algorithm.dataset is None else f"{len(algorithm.dataset):,} steps{_place(algorithm.dataset)}",
        "replay": _describe_replay(algorithm),
        "simulator" if settings.env.backend == "batched" else "backend": plan.source.note,
        "reads": "; ".join(filter(None, [plan.spaces.describe_kinds(), *readers])),
        "wrappers": ", ".join(settings.wrappers) or "none",
        "callbacks": ", ".join(callbacks),
        "trackers": ", ".join(settings.log.trackers),
        "network": f"{' '.join(filter(None, layers))}, {size:,} parameters",
        "frozen": _describe_frozen(algorithm),
        "teacher": plan.algo.teacher_name() or "",
        "opponents": _describe_opponents(plan),
        "weights": weights_origin,
        "device": ", ".join(device),
        "because": plan.device_reason,
        "folder": str(folder.path),
    }
    for label, text in lines.items():
        if text:
            log.info("%-10s%s", label, text)


def _describe_opponents(plan: Plan) -> str:
    settings = plan.settings
    in_evaluation = f"; in evaluation {', '.join(settings.eval.opponents)}" if settings.eval.episodes else ""
    return ", ".join(settings.env.opponents) + in_evaluation if plan.spaces.seats else ""


def _place(storage: Storage) -> str:
    if storage.learning_device.type == "cpu":
        return ""
    return f", on {storage.device}" if storage.placement == "device" else ", in main memory"


def _describe_widths(plan: Plan) -> str:
    network = plan.settings.network
    if isinstance(plan.algo, EpsilonGreedyKeys):
        return "-".join(map(str, network.q_hidden() or []))
    both = network.hidden_of("actor"), network.hidden_of("critic")
    actor, critic = ("-".join(map(str, widths or [])) for widths in both)
    return actor if actor == critic or not plan.algo.has_critic_keys else f"{actor} (critic {critic or 'linear'})"


def _describe_frozen(algorithm: Algorithm) -> str:
    if not (entries := algorithm.context.networks.settings.freeze):
        return ""
    text = f"{', '.join(entries)}: {sum(weight.numel() for weight in algorithm.context.frozen):,} more parameters"
    count = max((moments.final_count or 0 for moments in algorithm.normalize_observation.by_name.values()), default=0)
    if count > 1 and not algorithm.settings.is_offline:
        return f"{text}, and their normaliser once it has seen {count:,} observations"
    return f"{text}, and their normaliser" if count else text


def _describe_replay(algorithm: Algorithm) -> str:
    """Return nothing for a run on a CPU, where replay has only one place."""
    if algorithm.replay is None or not (place := _place(algorithm.replay.storage)):
        return ""
    return f"{algorithm.replay.storage.capacity:,} steps{place}"


def final_result(progress: Progress, reward_per_step: float | None) -> str:
    """Return the text that follows "Finished N steps in T"."""
    if progress.eval_return is not None:
        metric = "" if progress.metric == "return" else f" and {progress.metric} {score(progress.score)}"
        how = "" if progress.deterministic else ", from sampled actions"
        return f" with an evaluation return of {score(progress.eval_return)}{metric}{how}"
    if progress.score is not None:
        return f" with a training {progress.metric} of {score(progress.score)}"
    return "" if reward_per_step is None else f" with a reward of {score(reward_per_step)} a step"


def baseline_scores(row: dict[str, float], metric: str) -> list[tuple[str, float]]:
    """Return the name and the score of each baseline in a logged row."""
    tags = ((tag.split("/", 2), value) for tag, value in row.items() if tag.startswith("baseline/"))
    return [(parts[1], value) for parts, value in tags if parts[2:] == [metric]]


def opponent_names(row: dict[str, float]) -> list[str]:
    """Return the opponents that a game's evaluation has played."""
    return [match[1] for tag in row if (match := re.fullmatch("eval/vs/(.*)/win_rate", tag))]


def _against(row: dict[str, float], name: str) -> str:
    mean, wins, losses = (row[f"eval/vs/{name}/{measure}"] for measure in ("return", "win_rate", "loss_rate"))
    return f"vs {name} {score(mean)}" + (f" (wins {wins:.0%}, loses {losses:.0%})" if wins or losses else "")


class Display:
    def __init__(self, steps: int, total_steps: int, metric: str) -> None:
        self.metric = metric
        self.total_steps = total_steps
        self.last_line = time.monotonic()
        self.shows_return = True
        self.episode_return: float | None = None
        self.reward_per_step: float | None = None
        columns = bars.BarColumn(bar_width=None), bars.TextColumn("{task.description}", markup=False)
        self.bar = bars.Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self.bar.speed_estimate_period = SECONDS_OF_SPEED
        self.task = self.bar.add_task("starting", total=total_steps, completed=steps)
        self.bar.start()

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def progress(self, steps: int) -> None:
        self.bar.update(self.task, completed=steps, description=self._status(steps))
        if self.bar.disable and time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES:
            self._line(self._status(steps))

    def evaluated(self, steps: int, row: dict[str, float], deterministic: bool, costs: str = "") -> None:
        costs = f"  {costs}" if costs else ""
        if opponents := opponent_names(row):
            label = "eval" if self.metric == "return" else self.metric  # `return` on this line is training's
            result = f"{label} {score(row.get(f'eval/{self.metric}'))}"
            result += "".join(f"  {_against(row, name)}" for name in opponents)
            result += "".join(
                f"  {name} vs {opponent} {score(value)}"
                for opponent in opponents
                for name, value in baseline_scores(row, f"vs/{opponent}/return")
                if name != "random" or opponent not in ("random", "self")
            )
        elif "eval/return" in row:
            std = row["eval/return_std"]
            result = f"eval {score(row['eval/return'], std)} ± {score(std)}"
            others = [name for name in dict.fromkeys([SUCCESS_RATE, self.metric]) if name != "return"]
            result += "".join(f"  {name} {score(row[f'eval/{name}'])}" for name in others if f"eval/{name}" in row)
            result += costs
            if not deterministic:
                greedy = f"; greedy {score(row['eval/greedy_score'])}" if "eval/greedy_score" in row else ""
                result += f"  (sampled{greedy})"
            result += "".join(f"  {name} {score(value, std)}" for name, value in baseline_scores(row, self.metric))
        else:
            result = f"training {self.metric} {score(row[TRAINING_SCORE])}{costs}"
        self._line(f"{self._status(steps)}  {result}" if self.bar.disable else f"{self._count(steps)}  {result}")

    def _line(self, text: str) -> None:
        self.last_line = time.monotonic()
        log.info("%s", text)

    def _count(self, steps: int) -> str:
        total = f"{self.total_steps:,}"
        return f"step {steps:>{len(total)},}/{total}"

    def _status(self, steps: int) -> str:
        text = f"{self._count(steps)}  return {score(self.episode_return)}"
        if not self.shows_return:
            text = self._count(steps)
        elif self.episode_return is None and self.reward_per_step is not None:  # no episode has ended yet
            text = f"{self._count(steps)}  reward {score(self.reward_per_step)} a step"
        if (left := self.seconds_left(steps)) is not None:
            text += f"  {self.bar.tasks[0].speed:,.0f} steps/s  {duration(left)} left"
        return text

    def seconds_left(self, steps: int) -> float | None:
        """Estimate the time left. The bar's speed counts from the end of the first update, which includes compiling."""
        return max(0, self.total_steps - steps) / speed if (speed := self.bar.tasks[0].speed) else None
