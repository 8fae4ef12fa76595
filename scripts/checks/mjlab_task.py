"""One of mjlab's own tasks, for real_simulators.py."""

import mjlab.tasks  # noqa: F401  importing it registers the tasks
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg


def make(num_envs, device, render_mode=None, seconds=5.0):
    cfg = load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs = num_envs
    cfg.episode_length_s = seconds
    cfg.auto_reset = False  # so that the final observations are kept
    cfg.viewer.width, cfg.viewer.height = 160, 120  # a CPU renders slowly
    cfg.viewer.enable_shadows = cfg.viewer.enable_reflections = False
    return ManagerBasedRlEnv(cfg, device=device, render_mode=render_mode)
