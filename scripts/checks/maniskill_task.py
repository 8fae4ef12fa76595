"""A ManiSkill task for real_simulators.py. It draws nothing, so unlike ManiSkill's own tasks it needs no Vulkan."""

import gymnasium as gym
import sapien
import torch
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.utils.registration import register_env
from mani_skill.utils.structs.pose import Pose


@register_env("SteerBall-v1", max_episode_steps=30, render_backend="none")
class SteerBall(BaseEnv):
    """Set the velocity of a floating ball, to bring it to the origin."""

    def __init__(self, **kwargs):
        super().__init__(robot_uids="none", **kwargs)
        self.single_action_space = gym.spaces.Box(-1, 1, (2,))
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)

    def _load_scene(self, options):
        builder = self.scene.create_actor_builder()
        builder.add_sphere_collision(radius=0.05)
        builder.initial_pose = sapien.Pose()
        self.ball = builder.build("ball")
        self.ball.disable_gravity = True

    def _initialize_episode(self, env_idx, options):
        position = 2 * torch.rand(len(env_idx), 3, device=self.device) - 1
        position[:, 2] = 0
        self.ball.set_pose(Pose.create_from_pq(position))

    def step(self, action):
        self.ball.set_linear_velocity(torch.nn.functional.pad(2 * action, (0, 1)))
        return super().step(None)

    def get_state_dict(self):
        return self.scene.get_sim_state()

    def _get_obs_agent(self):
        return {}

    def _get_obs_extra(self, info):
        return {"position": self.ball.pose.p[:, :2]}

    def evaluate(self):
        return {"success": self.ball.pose.p.norm(dim=1) < 0.15}

    def compute_normalized_dense_reward(self, obs, action, info):
        return -self.ball.pose.p.norm(dim=1)
