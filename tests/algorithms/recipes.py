"""A small run of any algorithm, put together from its keys and the spaces that it takes."""

import warnings

import minari
import numpy as np
from by_hand import LINE, TWO, spaces_of
from minari.data_collector import EpisodeBuffer

from rltrain.config.compose import shipped_algorithms

ALGORITHMS = {algo.name: algo for algo in shipped_algorithms()}
# An algorithm gets those of these that it has.
SMALL = {
    "horizon": 4,
    "batch_size": 8,
    "epochs": 2,
    "buffer_size": 100,
    "warmup_steps": 16,
    "updates_per_step": 0.25,
    "target_every": 8,
    "actor_delay": 2,
    "atoms": 5,
    "quantiles": 5,
    "critic_hidden": "[8]",
    "embedding_size": 8,
    "batch_norm_warmup": 2,
    "imitation_batch_size": 8,
    "imitation_updates": 1,
    "discriminator_updates": 1,
    "demonstrations": "shown",
    "teacher": "random",
}
LEARNING = SMALL | {
    "optimizer": "adam",
    "lr": 3e-3,
    "alpha": 0.05,
    "actor_delay": 1,
    "actor_lr": 1e-2,
    "discriminator_lr": 3e-3,
    "discriminator_updates": 2,
    "batch_size": 32,
    "buffer_size": 1000,
    "warmup_steps": 200,
    "updates_per_step": 0.5,
    "critic_hidden": "[32]",
    "batch_norm_warmup": 1000,
    "assessment_after": 0,
    "teacher": "teacher_envs:answers_the_cue",
    "assessment_episodes": 4,
}


def keys(name, values):
    given = [f"algo.{key}={value}" for key, value in values.items() if hasattr(ALGORITHMS[name], key)]
    return " ".join([f"algo={name} preset=plain env.backend=sync env.num_envs=2", *given])


def first_fit(name, discrete, continuous, team):
    """Whichever of the three it takes, in that order."""
    options = {discrete: spaces_of(TWO), continuous: spaces_of(LINE), team: spaces_of(TWO, agents=2)}
    return next(line for line, spaces in options.items() if not ALGORITHMS[name].incompatibility(spaces))


def write_dataset(name, env, episodes):
    """Each episode is its observations, actions and rewards, and terminates."""
    buffers = []
    for observations, actions, rewards in episodes:
        last = np.arange(len(rewards)) == len(rewards) - 1
        columns = {"observations": np.array(observations), "actions": np.array(actions), "rewards": rewards}
        buffers.append(EpisodeBuffer(**columns, terminations=list(last), truncations=list(last & False), infos={}))
    with warnings.catch_warnings(action="ignore"):
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        minari.create_dataset_from_buffers(f"{name}-v0", buffers, **spaces)


def demonstrate(name, env, choose, episodes):
    """Record the dataset `shown` with a scripted policy, if this algorithm needs one."""
    if not hasattr(ALGORITHMS[name], "demonstrations"):
        return
    played = []
    for seed in range(episodes):
        observations, actions, rewards, over = [env.reset(seed=seed)[0]], [], [], False
        while not over:
            actions.append(choose(seed, observations[-1]))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation), rewards.append(reward)
            over = terminated or truncated
        played.append((observations, actions, rewards))
    write_dataset("shown", env, played)


# One of each, between them using most options, for the simulated device.
REPLAY = "algo.warmup_steps=8 algo.updates_per_step=0.125"
FAMILIES = {
    "a2c": "env=device_envs:Gearbox network=lstm network.memory.size=4",
    "ppo": "env=Pendulum wrappers=mujoco algo.gsde=true algo.squash=true algo.lr_schedule=adaptive"
    " algo.recompute_advantage=true",
    "sil": "env=toy_envs:Masked algo.imitation_updates=1 network.activation=tanh",
    "gail": "env=device_envs:Gearbox algo.demonstrations=toy/expert algo.epochs=1 algo.discriminator_updates=1"
    " algo.target_kl=null",
    "dqn": f"env=toy_envs:Strict env.kwargs.observation=nested {REPLAY}",
    "rainbow": f"env=toy_envs:Masked algo.atoms=5 {REPLAY}",
    "td3": f"env=Pendulum algo.noise=ou algo.actor_delay=1 {REPLAY}",
    "sac": f"env=Pendulum wrappers=mujoco {REPLAY}",
    "seac": "env=toy_envs:Leavers network=gru network.memory.size=4",
    "mappo": "env=toy_envs:Leavers algo.team_value=true algo.epochs=1 algo.target_kl=1",
}
