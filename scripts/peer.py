"""Times Stable-Baselines3, with sb3-contrib, or SBX on one case. benchmark.py runs it with the peers' own Python.

Usage: peer.py LIBRARY CASE THREADS WARM_STEPS TIMED_STEPS. Prints the steady rate and the seconds that it timed.
"""

import importlib
import json
import sys
import time

import sb3_contrib
import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack


def build(library, case, threads):
    if case == "ppo-pong":
        importlib.import_module("ale_py")
        workers = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if threads > 1 else {}
        envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8, **workers), 4)
        return library.PPO("CnnPolicy", envs, n_steps=128, batch_size=256, n_epochs=4, device="cpu")
    if case == "dqn":
        options = {"learning_starts": 1000, "train_freq": 4, "target_update_interval": 500, "buffer_size": 100_000}
        network = {"net_arch": [256, 256]}
        return library.DQN("MlpPolicy", "CartPole-v1", 3e-4, batch_size=64, policy_kwargs=network, **options)
    if case == "sac":
        return library.SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=1000, batch_size=256, device="cpu")
    if case == "tqc":
        return sb3_contrib.TQC("MlpPolicy", "HalfCheetah-v5", learning_starts=1000, device="cpu")
    if case == "crossq":
        return sb3_contrib.CrossQ("MlpPolicy", "HalfCheetah-v5", learning_starts=100, device="cpu")
    if case == "qrdqn":
        options = {"learning_starts": 1000, "target_update_interval": 500, "buffer_size": 100_000}
        return sb3_contrib.QRDQN("MlpPolicy", "CartPole-v1", 3e-4, device="cpu", **options)
    envs, horizon, batch = {"ppo-1": (1, 2048, 64), "ppo-16": (16, 128, 512)}[case]
    envs = make_vec_env("HalfCheetah-v5", envs)
    return library.PPO("MlpPolicy", envs, n_steps=horizon, batch_size=batch, n_epochs=10, device="cpu")


if __name__ == "__main__":
    name, case, (threads, warm, timed) = sys.argv[1], sys.argv[2], map(int, sys.argv[3:])
    torch.set_num_threads(threads)
    model = build(importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[name]), case, threads)
    model.learn(warm)
    steps, start = model.num_timesteps, time.perf_counter()
    model.learn(timed, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    print(json.dumps({"rate": (model.num_timesteps - steps) / seconds, "timed": seconds}))
