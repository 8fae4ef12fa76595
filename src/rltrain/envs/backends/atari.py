"""The `native` backend for Atari: ALE's threaded vector env, which does the standard preprocessing itself."""

from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv

from rltrain.envs.backends.info_tallies import InfoTallies
from rltrain.envs.building.construction import build_env
from rltrain.envs.factory import EnvFactory
from rltrain.envs.restore.history import ActionLog
from rltrain.envs.vector import Episode, Restored, Step, VectorEnv
from rltrain.envs.wrappers.built_in import fire_action
from rltrain.envs.wrappers.stack import emulator_kwargs
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays


class AtariEnvs(VectorEnv):
    uses_other_cores = True

    def __init__(self, factory: EnvFactory, spaces: Spaces, num_envs: int, threads: int) -> None:
        self.factory = factory
        self.spaces = spaces
        self.num_envs = num_envs
        stack = factory.wrappers
        spec = factory.spec()
        assert spec is not None
        options = spec.kwargs | factory.kwargs | emulator_kwargs(stack)
        template = build_env(factory).env
        self.fire = fire_action(template) if "fire_reset" in stack else None
        template.close()
        self.life_ends_episode = "life_loss" in stack
        self.reward_limit = stack.get("clip_reward", {}).get("limit", np.inf)

        shared_metadata = dict(AtariVectorEnv.metadata)
        # This class handles reward clipping and lives, so that logged scores are for whole games and unclipped.
        self.emulators = AtariVectorEnv(
            options["game"],
            num_envs,
            num_threads=min(threads, num_envs),
            autoreset_mode="SameStep",
            max_num_frames_per_episode=options["max_num_frames_per_episode"],
            repeat_action_probability=options["repeat_action_probability"],
            full_action_space=options["full_action_space"],
            img_height=stack["grey_resize"]["size"],
            img_width=stack["grey_resize"]["size"],
            stack_num=spaces.frame_stack,
            frameskip=stack["frame_skip"]["frames"],
            maxpool=stack["frame_skip"]["max_pool"],
            noop_max=stack.get("noop_start", {}).get("max_noops", 0),
            use_fire_reset=self.fire is not None,
            reward_clipping=False,
        )
        # ALE writes its autoreset mode into a dict that every Gymnasium vector env shares.
        AtariVectorEnv.metadata.clear()
        AtariVectorEnv.metadata.update(shared_metadata)

        self.returns = np.zeros(num_envs)
        self.lengths = np.zeros(num_envs, np.int64)
        self.lives = np.zeros(num_envs, np.int64)
        self.awaits_fire = np.zeros(num_envs, bool)
        self.histories: list[ActionLog] = []
        self.tallies = InfoTallies(factory.episode_info, num_envs)
        self.first_frames = np.zeros(num_envs, np.int64)  # the frame at which each game began

    def reset(self, seed: int) -> Arrays:
        self.histories = [ActionLog(self.factory, seed, index) for index in range(self.num_envs)]
        return self._seed({index: history.seed for index, history in enumerate(self.histories)})

    def _seed(self, seeds: dict[int, int]) -> Arrays:
        """Reset the envs in `seeds` with their seeds, and return every env's observation."""
        chosen = np.isin(np.arange(self.num_envs), list(seeds))
        ordered = np.array([seeds[index] for index in sorted(seeds)])
        frames, info = self.emulators.reset(seed=ordered, options={"reset_mask": chosen})
        self.returns[chosen] = self.lengths[chosen] = self.awaits_fire[chosen] = 0
        self.lives[chosen] = info["lives"][chosen]
        self.first_frames[chosen] = (info["frame_number"] - info["episode_frame_number"])[chosen]
        for index in seeds:
            self.tallies.begin_episode(index)
        return {"observation": frames[:, None]}

    def step(self, actions: np.ndarray) -> Step:
        for history, action in zip(self.histories, actions):
            history.record(action)
        step = self._advance(actions)
        seeds = {episode.env: self.histories[episode.env].seed_for_reset() for episode in step.episodes}
        if to_seed := {index: seed for index, seed in seeds.items() if seed is not None}:
            step.observation["observation"][list(to_seed)] = self._seed(to_seed)["observation"][list(to_seed)]
        return step

    def _advance(self, actions: np.ndarray) -> Step:
        pressed = actions[:, 0, 0] if self.fire is None else np.where(self.awaits_fire, self.fire, actions[:, 0, 0])
        frames, reward, terminated, truncated, info = self.emulators.step(np.ascontiguousarray(pressed))
        over = terminated | truncated
        if self.tallies.reductions:
            self._tally(info, terminated, over)
        lost_life = (info["lives"] < self.lives) & ~over
        self.lives = info["lives"].astype(np.int64)
        self.awaits_fire = lost_life
        self.returns += reward
        self.lengths += 1

        next_observation = frames
        episodes = []
        if over.any():
            next_observation = np.where(over[:, None, None, None], info["final_obs"], frames)
            for index in over.nonzero()[0].tolist():
                score = float(self.returns[index])
                episodes.append(Episode(index, [score], score, int(self.lengths[index]), self.tallies.result(index)))
                self.tallies.begin_episode(index)
            self.returns[over] = self.lengths[over] = 0
        return Step(
            {"observation": frames[:, None]},
            {"observation": next_observation[:, None]},
            reward.astype(np.float32).clip(-self.reward_limit, self.reward_limit)[:, None],
            (terminated | (lost_life & self.life_ends_episode))[:, None],
            truncated[:, None],
            {},
            episodes,
        )

    def _tally(self, info: Arrays, terminated: np.ndarray, over: np.ndarray) -> None:
        """Tally the step's info. Where a game has ended, ALE gives the next game's info, so derive the final values."""
        first_frames = info["frame_number"] - info["episode_frame_number"]
        frame = np.where(over, first_frames, info["frame_number"])
        lives_left = np.where(terminated & (self.lives == 1), 0, self.lives)
        lives = np.where(over, lives_left, info["lives"])
        self.tallies.add({"episode_frame_number": frame - self.first_frames, "frame_number": frame, "lives": lives})
        self.first_frames = first_frames

    def info_names(self) -> list[str]:
        return ["episode_frame_number", "frame_number", "lives"]

    def save(self) -> list[dict[str, Any]]:
        return [history.save() for history in self.histories]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        """Replay the saved actions. The emulators step together, so each is seeded so that all replays end at once."""
        self.histories = [ActionLog.at_last_seed(self.factory, state) for state in saved]
        for history, state in zip(self.histories, saved):
            history.steps = state["steps"]
            history.actions = list(state["actions"])
        observation = self._seed(dict.fromkeys(range(self.num_envs), 0))
        idle = np.zeros((1, 1), np.int64)
        for remaining in range(max(history.steps for history in self.histories), -1, -1):
            if to_seed := {index: log.seed for index, log in enumerate(self.histories) if log.steps == remaining}:
                observation["observation"][list(to_seed)] = self._seed(to_seed)["observation"][list(to_seed)]
            if remaining:
                actions = [log.actions[-remaining] if log.steps >= remaining else idle for log in self.histories]
                observation = self._advance(np.stack(actions)).observation
        return Restored(observation)

    def close(self) -> None:
        self.emulators.close()
