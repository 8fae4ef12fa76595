"""Two tasks that show only part of their state, so that a policy needs a memory.

rltrain algo=sac env=partial:PendulumVelocity preset=memory
rltrain algo=dqn env=partial:CartPolePosition preset=memory
"""

import gymnasium as gym


def showing(env_id, entries, render_mode):
    env = gym.make(env_id, render_mode=render_mode)
    whole = env.observation_space
    space = gym.spaces.Box(whole.low[entries], whole.high[entries])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[entries], space)


def PendulumVelocity(render_mode=None):
    """The angular velocity, without the angle."""
    return showing("Pendulum-v1", [2], render_mode)


def CartPolePosition(render_mode=None):
    """The cart's place and the pole's angle, without their velocities."""
    return showing("CartPole-v1", [0, 2], render_mode)
