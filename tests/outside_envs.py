"""Envs that hold something outside their process: programs, or a folder that only one copy can have."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv


class Short(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, "f"), 1.0, self.time == 3, False, {}


def note(pid):
    with open("programs", "a") as file:
        print(pid, file=file)


class Restarting(Short):
    """Each reset starts a program and a fork, and waits until SIGTERM has ended them."""

    def reset(self, seed=None, options=None):
        program = subprocess.Popen(["sleep", "60"])
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        fork.start()
        program.terminate()
        fork.terminate()
        fork.join()
        assert program.wait() == fork.exitcode == -signal.SIGTERM
        return super().reset(seed=seed)


class Careless(Short):
    """It never ends its programs. One has a session of its own, one no variables, and one has lost its parent."""

    def __init__(self, fault=None):
        self.fault = fault
        note(subprocess.Popen(["sleep", "60"], start_new_session=True, close_fds=False).pid)
        os.system("setsid sleep 60 & echo $! >> programs" if Path("/usr/bin/setsid").exists() else "true")
        if fault:
            note(subprocess.Popen(["/bin/sleep", "60"], env={}).pid)

    def step(self, action):
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "hang":
            time.sleep(60)
        return super().step(action)

    def close(self):
        Path("closed").touch()


class Claim:
    """Making a folder fails while another copy has it."""

    def claim(self, env_index):
        self.folder = Path(f"copy_{env_index}")
        self.folder.mkdir()
        Path(f"seen_{env_index}").touch()

    def close(self):
        self.folder.rmdir()


class Claiming(Claim, Short):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, env_index=0, render_mode=None):
        self.claim(env_index)

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Heir(Claiming):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


class ClaimingWrapper(Claim, gym.Wrapper):
    def __init__(self, env, env_index):
        gym.Wrapper.__init__(self, env)
        self.claim(env_index)


class Team(Claim, ParallelEnv):
    possible_agents = ["a", "b"]

    def __init__(self, env_index):
        self.claim(env_index)

    def observation_space(self, agent):
        return Short.observation_space

    def action_space(self, agent):
        return Short.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.zeros(1, "f")), {agent: {} for agent in self.agents}

    def step(self, actions):
        observations, infos = self.reset()
        self.agents = []
        return observations, *(dict.fromkeys(actions, value) for value in (1.0, True, False)), infos


def team(**kwargs):
    return Team(**kwargs)


def hiding(**kwargs):
    return Claiming(**kwargs)


class Simulator(Claim, gym.vector.SyncVectorEnv):
    def __init__(self, num_envs, env_index):
        gym.vector.SyncVectorEnv.__init__(self, [Short] * num_envs)
        self.claim(env_index)


gym.register("Claiming-v0", "outside_envs:Claiming")
