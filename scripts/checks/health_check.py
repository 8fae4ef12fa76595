"""Counts the false alarms and the misses of the health warnings.

    python scripts/checks/health_check.py [--seeds 0 1 2] [--out runs/health] [--only NAME ...]
    python scripts/checks/health_check.py --replay FOLDER ...

The first form trains cheap runs that are healthy, and others that are broken on purpose. Running it again continues
where it was. The second trains nothing: it reads the logs of every run under the folders, and lists what they warn of.
"""

import argparse
import contextlib
import csv
import io
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import rltrain
from rltrain.checkpoint.store import Checkpoints
from rltrain.cli.main import dispatch
from rltrain.config.stored import read_settings
from rltrain.diagnostics.health import LARGEST_FALL, Health
from rltrain.runs.folder import RunFolder
from rltrain.runs.metrics import read_rows
from rltrain.spaces.serialization import spaces_from_json
from rltrain.system.terminal import score

COMMON = "threads=1 compile=false device=cpu log.every=1000"
BAD_SCORE = ("random", "reward", "fall")  # the warnings that say that a run has done badly


class Case(NamedTuple):
    line: str
    expected: tuple[tuple[str, ...], ...] = ()  # a broken run must give one warning of each group


def wrapped(name: str) -> str:
    return f"wrappers.own._target_=health_check:{name}"


PPO = "algo=ppo env=CartPole preset=none total_steps=15000"
DQN = "algo=dqn env=CartPole preset=plain network.hidden=[64,64] total_steps=8000"
STEADY_DQN = f"{DQN} algo.lr=1e-3 algo.lr_schedule=linear algo.target_every=100 algo.gamma=0.95"
WILD_DQN = f"{DQN} algo.lr=0.02 algo.target_every=1 algo.gamma=0.999"
REPLAY = "network.hidden=[32,32] algo.batch_size=64 algo.updates_per_step=0.25 algo.warmup_steps=500 total_steps=5000"
CAR = "algo=ppo env=MountainCar preset=none total_steps=10000"
AIM = "env=health_check:Aim"
CASES = {
    "ppo": Case(PPO),
    "ppo_acrobot": Case("algo=ppo env=Acrobot total_steps=20000"),
    "ppo_late_start": Case(CAR),
    "ppo_bang_bang": Case(f"algo=ppo {AIM} env.kwargs.reach=5 algo.lr=3e-3 total_steps=10000"),
    "ppo_noisy_rewards": Case(f"algo=ppo {AIM} env.kwargs.noise=5 total_steps=10000"),
    "ppo_one_episode": Case(f"{PPO} eval.episodes=1"),
    "ppo_no_evaluation": Case(f"{PPO} eval.episodes=0"),
    "ppo_warm_start": Case(f"{PPO} total_steps=6000 env.max_episode_steps=30 algo.lr=1e-5 init_from={{ppo}}"),
    "a2c": Case("algo=a2c env=CartPole total_steps=20000"),
    "dqn": Case(STEADY_DQN),
    "dqn_large_rewards": Case(f"{STEADY_DQN} {wrapped('Scaled')} +wrappers.normalize_reward={{{{}}}}"),
    "sac": Case(f"algo=sac {AIM} {REPLAY}"),
    "td3": Case(f"algo=td3 {AIM} {REPLAY}"),
    "dqn_diverging": Case(WILD_DQN, (("q",), BAD_SCORE)),
    "dqn_diverging_large_rewards": Case(f"{WILD_DQN} {wrapped('Scaled')} algo.lr=0.2", (("q",), BAD_SCORE)),
    "dqn_blind": Case(f"{STEADY_DQN} {wrapped('Blind')}", (BAD_SCORE,)),
    "ppo_blind": Case(f"{PPO} {wrapped('Blind')}", (BAD_SCORE,)),
    "ppo_wrong_sign": Case(f"{PPO} {wrapped('Scaled')} wrappers.own.factor=-1", (BAD_SCORE,)),
    "ppo_huge_rate": Case(f"algo=ppo {AIM} algo.lr=0.5 total_steps=10000", (BAD_SCORE,)),
    "ppo_unreached_goal": Case(f"{CAR} env.max_episode_steps=50", (BAD_SCORE,)),
    "td3_huge_rate": Case(f"algo=td3 {AIM} {REPLAY} algo.lr=0.3 algo.bounds_coef=0", (BAD_SCORE,)),
}


class Aim(gym.Env):
    """Ten steps, each of which costs the distance from the action to a target. A far target makes a bound the best."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, reach: float = 0.8, noise: float = 0.0) -> None:
        self.reach = reach
        self.noise = noise

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return self._new_target(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        reward = self.noise * self.np_random.normal() - abs(action[0] - self.reach * self.target[0])
        return self._new_target(), float(reward), False, self.steps == 10, {}

    def _new_target(self) -> Any:
        self.target = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.target


class Blind(gym.ObservationWrapper):
    """Replaces the observation with noise."""

    def observation(self, observation: Any) -> Any:
        return self.np_random.uniform(-0.1, 0.1, observation.shape).astype(observation.dtype)


class Scaled(gym.RewardWrapper):
    def __init__(self, env: gym.Env, factor: float = 1000.0) -> None:
        super().__init__(env)
        self.factor = factor

    def reward(self, reward: Any) -> float:
        return self.factor * reward


def replay(folder: RunFolder) -> dict[str, str]:
    """Return the warnings that today's rules give for a run's logged rows."""
    summary = folder.read_summary()
    checkpoint = Checkpoints(folder.checkpoints).peek()
    health = Health(read_settings(folder), spaces_from_json(checkpoint["spaces"]) if checkpoint else None)
    found: dict[str, str] = {}
    for row in read_rows(folder.metrics_file):
        found |= health.read(row, summary.get("scored_since", 0))
    return found | (health.conclude() if summary.get("status") == "finished" else {})


def replay_all(roots: list[Path]) -> None:
    folders = sorted({path.parent for root in roots for path in root.rglob("metrics.jsonl")})
    faults: Counter[str] = Counter()
    warned = 0
    for path in folders:
        found = replay(RunFolder(path))
        faults.update(found.keys())
        warned += bool(found)
        for warning in found.values():
            print(f"{path}: {warning}")
    print(f"{warned} of {len(folders)} runs have a warning.", *(f"{name}: {count}" for name, count in faults.items()))


def has_really_fallen(path: Path) -> bool:
    """Whether 100 fresh episodes of the best and the final policy bear out a warning that the run has fallen."""
    means = {}
    for at in ("best", "latest"):
        out = path / f"{at}.csv"
        with contextlib.redirect_stdout(io.StringIO()):
            dispatch(["eval", str(path), f"at={at}", "episodes=100", f"out={out}"])
        means[at] = np.mean([float(row["return"]) for row in csv.DictReader(out.read_text().splitlines())])
    rows = read_rows(RunFolder(path).metrics_file)
    start = next(row["episode/return"] for row in rows if "episode/return" in row)
    return bool(means["best"] - means["latest"] > LARGEST_FALL * (means["best"] - start))


def train_and_count(names: list[str], seeds: list[int], out: Path) -> None:
    runs: Counter[bool] = Counter()
    mistakes: Counter[bool] = Counter()
    falls = 0
    for name in names:
        case = CASES[name]
        for seed in seeds:
            path = out / name / f"seed-{seed}"
            line = case.line.format(ppo=out / "ppo" / f"seed-{seed}")
            with contextlib.redirect_stdout(io.StringIO()):
                summary = rltrain.train(*f"{COMMON} {line} seed={seed}".split(), f"run_dir={path}")
            found = replay(RunFolder(path))
            is_broken = bool(case.expected)
            if not is_broken and "fall" in found and has_really_fallen(path):  # healthy settings can end badly
                print(f"{name:28} {seed:3} {score(summary['score']):>8}  has fallen   {' '.join(found)}", flush=True)
                falls += 1
                continue
            is_wrong = not all(found.keys() & group for group in case.expected) if is_broken else bool(found)
            runs[is_broken] += 1
            mistakes[is_broken] += is_wrong
            verdict = ("MISS" if is_broken else "FALSE ALARM") if is_wrong else "right"
            print(f"{name:28} {seed:3} {score(summary['score']):>8}  {verdict:12} {' '.join(found)}", flush=True)
    print(
        f"False alarms: {mistakes[False]} of {runs[False]} healthy runs. {falls} more were rightly said to have fallen."
    )
    print(f"Misses: {mistakes[True]} of {runs[True]} broken runs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replay", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/health"))
    arguments = parser.parse_args()
    if arguments.replay:
        replay_all(arguments.replay)
    else:
        train_and_count(arguments.only, arguments.seeds, arguments.out)


if __name__ == "__main__":
    main()
