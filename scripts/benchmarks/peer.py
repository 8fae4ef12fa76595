"""Times another library on one case. benchmark.py runs it with that library's own Python.

Usage: peer.py LIBRARY CASE WARM_STEPS TIMED_STEPS THREADS COMPILE DEVICE WORKERS.
Prints the steady rate and the seconds timed.
"""

import importlib
import json
import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

# Envs, horizon, batch size and epochs.
PPO_SIZES = {
    "ppo-1": (1, 2048, 64, 10),
    "ppo-16": (16, 128, 512, 10),
    "ppo-cartpole": (16, 128, 256, 10),
    "ppo-batched": (4096, 24, 24_576, 5),
    "ppo-pong": (8, 128, 256, 4),
    "ppo-own-env": (16, 128, 512, 10),
    "ppo-own-cheap": (16, 128, 512, 10),
    "ppo-own-random": (16, 128, 512, 10),
    "ppo-own-1": (1, 2048, 64, 10),
}
# The classes in own_envs.py.
OWN_ENVS = {
    "ppo-own-env": "Cheetah",
    "ppo-own-cheap": "Corridor",
    "ppo-own-random": "WindyCorridor",
    "ppo-own-1": "Cheetah",
}


class Options(NamedTuple):
    threads: int
    compile: bool
    device: str
    workers: bool  # whether SB3 steps a user's env in a SubprocVecEnv


def stable_baselines(case, options, module="stable_baselines3"):
    """Like each function for a library, it gives one that trains for at least so many steps and says how many."""
    import torch

    torch.set_num_threads(options.threads)
    model = stable_baselines_model(importlib.import_module(module), case, options)

    def train(steps):
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return model.num_timesteps - before

    return train


def stable_baselines_model(library, case, options):
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    device = options.device
    paced = {"learning_starts": 1000, "target_update_interval": 500, "buffer_size": 100_000, "device": device}
    if case == "dqn":
        network = {"net_arch": [256, 256]}
        return library.DQN("MlpPolicy", "CartPole-v1", 3e-4, batch_size=64, policy_kwargs=network, **paced)
    if case == "sac":
        return library.SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=1000, batch_size=256, device=device)
    if case not in PPO_SIZES:
        import sb3_contrib

        if case.startswith("self-play"):
            return sb3_contrib.MaskablePPO("MlpPolicy", connect_four_as_one_agent(), device=device)
        if case == "qrdqn":
            return sb3_contrib.QRDQN("MlpPolicy", "CartPole-v1", 3e-4, **paced)
        algorithm, warmup = {"tqc": (sb3_contrib.TQC, 1000), "crossq": (sb3_contrib.CrossQ, 100)}[case]
        return algorithm("MlpPolicy", "HalfCheetah-v5", learning_starts=warmup, device=device)
    count, horizon, batch, epochs = PPO_SIZES[case]
    workers = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    if case in OWN_ENVS:
        env_class = getattr(importlib.import_module("own_envs"), OWN_ENVS[case])
        envs = make_vec_env(env_class, count, **workers if options.workers else {})
    elif case == "ppo-pong":
        importlib.import_module("ale_py")
        envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", count, **workers if options.threads > 1 else {}), 4)
    else:
        envs = make_vec_env("CartPole-v1" if case == "ppo-cartpole" else "HalfCheetah-v5", count)
    policy = "CnnPolicy" if case == "ppo-pong" else "MlpPolicy"
    return library.PPO(policy, envs, n_steps=horizon, batch_size=batch, n_epochs=epochs, device=device)


def connect_four_as_one_agent():
    """As in PettingZoo's tutorial for sb3-contrib, one masked agent makes the moves of both seats in a single env."""
    import gymnasium
    import pettingzoo

    class BothSeats(gymnasium.Env):
        game = pettingzoo.make("aec", "classic/connect_four-v3")
        observation_space = game.observation_space("player_0")["observation"]
        action_space = game.action_space("player_0")

        def reset(self, seed=None, options=None):
            self.game.reset(seed=seed)
            self.view = self.game.last()[0]
            return self.view["observation"], {}

        def step(self, action):
            mover = self.game.agent_selection
            self.game.step(action)
            self.view, _, terminated, truncated, _ = self.game.last()
            return self.view["observation"], self.game.rewards[mover], terminated, truncated, {}

        def action_masks(self):
            return self.view["action_mask"]

    return BothSeats()


def sbx(case, options):
    return stable_baselines(case, options, "sbx")


def rejax(case, options):
    """Gymnax's CartPole, with acting, the env and the updates in one compiled loop, and no logs or evaluation."""
    import jax
    from rejax import PPO

    count, horizon, batch, epochs = PPO_SIZES[case]
    sizes = {"num_envs": count, "num_steps": horizon, "num_minibatches": count * horizon // batch, "num_epochs": epochs}
    algorithm = PPO.create(env="CartPole-v1", agent_kwargs={"activation": "tanh"}, max_grad_norm=0.5, **sizes)
    loop = jax.jit(lambda state, turns: jax.lax.fori_loop(0, turns, lambda _, s: algorithm.train_iteration(s), state))
    state = loop(algorithm.init_state(jax.random.PRNGKey(0)), 1)  # the types settle here, so it compiles no third time

    def train(steps):
        nonlocal state
        rollouts = math.ceil(steps / (count * horizon))
        state = jax.block_until_ready(loop(state, rollouts))
        return rollouts * count * horizon

    return train


def rl_games(case, options):
    """On EnvPool's HalfCheetah."""
    import torch
    from rl_games.torch_runner import Runner

    count, horizon, batch, epochs = PPO_SIZES[case]
    plain = {"name": "default"}
    spread = {"mu_init": plain, "sigma_init": {"name": "const_initializer", "val": 0}, "fixed_sigma": True}
    network = {
        "name": "actor_critic",
        "separate": True,
        "space": {"continuous": {"mu_activation": "None", "sigma_activation": "None"} | spread},
        "mlp": {"units": [64, 64], "activation": "tanh", "initializer": plain},
    }
    config = {
        "name": case,
        "device": options.device,
        "env_name": "envpool",
        "env_config": {"env_name": "HalfCheetah-v5", "env_type": "gymnasium"},
        "num_actors": count,
        "horizon_length": horizon,
        "minibatch_size": batch,
        "mini_epochs": epochs,
        "learning_rate": 3e-4,
        "lr_schedule": None,
        "gamma": 0.99,
        "tau": 0.95,
        "e_clip": 0.2,
        "clip_value": False,
        "critic_coef": 1,
        "entropy_coef": 0,
        "bounds_loss_coef": 0,
        "grad_norm": 0.5,
        "truncate_grads": True,
        "normalize_advantage": True,
        "normalize_input": False,
        "mixed_precision": False,
        "reward_shaper": {"scale_value": 1},
    }
    kinds = {"algo": {"name": "a2c_continuous"}, "model": {"name": "continuous_a2c_logstd"}}
    runner = Runner()
    runner.load({"params": kinds | {"seed": 1, "torch_threads": options.threads, "network": network, "config": config}})
    agent = runner.algo_factory.create(runner.algo_name, base_name="run", params=runner.params)
    if options.compile:
        agent.model = torch.compile(agent.model)
    agent.init_tensors()
    agent.obs = agent.env_reset()

    def train(steps):
        rollouts = math.ceil(steps / (count * horizon))
        for _ in range(rollouts):
            agent.update_epoch()
            agent.train_epoch()
        return rollouts * count * horizon

    return train


def rsl_rl(case, options):
    """On the same simulator as rltrain, examples/puck.py, and with no logs."""
    import torch
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
    from puck import Puck

    class Env(Puck):
        num_actions = 2
        cfg = None

        def get_observations(self):
            return TensorDict(self.observe(), [self.num_envs])

        def step(self, action):
            observation, reward, terminated, truncated, _ = super().step(action.clamp(-1, 1))
            return TensorDict(observation, [self.num_envs]), reward, terminated | truncated, {"time_outs": truncated}

    torch.set_num_threads(options.threads)
    count, horizon, batch, epochs = PPO_SIZES[case]
    env = Env(count, options.device, curriculum=False)
    env.reset(0)
    model = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    sizes = {"num_learning_epochs": epochs, "num_mini_batches": count * horizon // batch}
    config = {
        "num_steps_per_env": horizon,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "critic"]},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
        "algorithm": {"class_name": "PPO", "schedule": "fixed", "use_clipped_value_loss": False, "rnd_cfg": None}
        | sizes,
        "torch_compile_mode": "default" if options.compile else None,
    }
    runner = OnPolicyRunner(env, config, device=options.device)

    def train(steps):
        rollouts = math.ceil(steps / (count * horizon))
        runner.learn(rollouts)
        return rollouts * count * horizon

    return train


LIBRARIES = {"sb3": stable_baselines, "sbx": sbx, "rejax": rejax, "rl_games": rl_games, "rsl_rl": rsl_rl}

if __name__ == "__main__":
    name, case, warm, timed, threads, compiles, device, workers = sys.argv[1:]
    train = LIBRARIES[name](case, Options(int(threads), compiles == "True", device, workers == "True"))
    train(int(warm))
    start = time.perf_counter()
    steps = train(int(timed)) if int(timed) else 0
    seconds = time.perf_counter() - start
    print(json.dumps({"rate": steps / seconds, "timed": seconds}))
