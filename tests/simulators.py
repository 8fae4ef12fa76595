"""One tiny task, in the convention of each kind of batched simulator."""

import fcntl
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

WIDE = spaces.Box(-np.inf, np.inf, (1,))


def vector(env, num_envs, mode, **kwargs):
    """Gymnasium's own vector env, over single ones."""
    module, name = env.split(":")
    kind = getattr(__import__(module), name)
    return gym.vector.SyncVectorEnv([lambda: kind(**kwargs)] * num_envs, autoreset_mode=mode, copy=False)


class Ladder(gym.Env):
    """Climbs by 1 + action, and is paid its height. It terminates from height 5, and is out of time after 3 steps."""

    observation_space = WIDE
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.height = self.age = 0
        return np.zeros(1, np.float32), {"height": -1}

    def step(self, action):
        self.height += 1 + action
        self.age += 1
        info = {"height": self.height, "is_success": self.height >= 5}
        return np.array([self.height], np.float32), float(self.height), self.height >= 5, self.age == 3, info


class Tomorrow(gym.Env):
    """Every episode is one step, which only a bootstrap from its true final observation sees through.

    It starts at 0 or, to show what they are worth, at 1 or 2, which pay 1 and 0 and terminate. From 0, action 0 pays
    nothing and runs out of time at 1; action 1 pays 0.3 and runs out of time at 2.
    """

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(3))
        return self.place, {}

    def step(self, action):
        if self.place:
            return self.place, float(self.place == 1), True, False, {}
        return 1 + action, 0.3 * action, False, True, {}


class Passes(gym.Env):
    """Episodes of 4 steps. Every other one succeeds at its second step, and at no other."""

    observation_space = WIDE
    action_space = spaces.Discrete(2)
    episodes = age = 0

    def reset(self, seed=None, options=None):
        self.episodes += self.age > 0
        self.age = 0
        return np.zeros(1, np.float32), {"success": True, "depth": 9, "height": -9}

    def step(self, action):
        self.age += 1
        height = [5, 2, 7, 3][self.age - 1]
        info = {"success": self.age == 2 and self.episodes % 2 == 0, "depth": -height, "height": height}
        return np.zeros(1, np.float32), 0.0, False, self.age == 4, info


class Ladders:
    """`Ladder` in torch, as Isaac Lab steps it: in its own buffers, with groups, and with no final observation."""

    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, device, final=None, finite_horizon=False, fault=None):
        self.num_envs, self.final, self.fault = num_envs, final, fault
        self.cfg = SimpleNamespace(is_finite_horizon=finite_horizon)
        self.height = torch.zeros(num_envs, 1, device=device)
        self.age = torch.zeros(num_envs, device=device)
        self.reward = torch.zeros(num_envs, device=device)
        self.info = {}

    def observe(self):
        return {"policy": self.height[: -1 if self.fault == "short" else None]}

    def restart(self, rows):
        self.height.masked_fill_(rows[:, None], 0)
        self.age.masked_fill_(rows, 0)

    def reset(self, seed=None):
        self.restart(self.age >= 0)
        return self.observe(), {}

    def climb(self, action):
        assert action.device == self.height.device and action.dtype == torch.int64
        self.height += 1 + action[:, None]
        self.age += 1
        self.reward.copy_(self.height[:, 0] * (torch.nan if self.fault == "nan" else 1))
        terminated = self.height[:, 0] >= 5
        self.info |= {"height": self.reward, "is_success": terminated, "log": {"Reward/mean": self.reward.mean()}}
        return terminated, self.age == 3

    def step(self, action):
        terminated, truncated = self.climb(action)
        if self.final:
            self.info[self.final] = {"policy": self.height.clone()}
        self.restart(terminated | truncated)
        return self.observe(), self.reward[: -1 if self.fault == "reward" else None], terminated, truncated, self.info


class AskedToReset(Ladders):
    """As mjlab with auto_reset=False."""

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device)
        self.cfg.auto_reset = False

    def reset(self, *, seed=None, env_ids=None):
        rows = self.age >= 0 if env_ids is None else torch.isin(torch.arange(self.num_envs), env_ids)
        self.restart(rows)
        return self.observe(), {}

    def step(self, action):
        assert (self.age < 3).all()
        terminated, truncated = self.climb(action)
        return self.observe(), self.reward, terminated, truncated, self.info


class MovesItsInfo(Ladders):
    """As ManiSkillVectorEnv: on a step with a reset, every row's info goes under final_info."""

    def step(self, action):
        terminated, truncated = self.climb(action)
        done = terminated | truncated
        info = dict(self.info)
        if done.any():
            final = {"final_observation": {"policy": self.height.clone()}, "_final_observation": done}
            info = final | {"final_info": info, "_final_info": done, "height": torch.full_like(self.reward, -1)}
        self.restart(done)
        return self.observe(), self.reward, terminated, truncated, info


class NeverResets:
    """As rsl_rl's VecEnv: no reset and no spaces. It has 3 envs, whatever it is asked for."""

    num_envs = 3
    num_actions = 1

    def __init__(self):
        self.inner = Ladders(3, "cpu")

    def get_observations(self):
        return self.inner.observe()

    def step(self, action):
        assert action.shape == (3, 1)
        observation, reward, terminated, truncated, info = self.inner.step((action[:, 0] > 0).long())
        return observation, reward, (terminated | truncated).long(), info | {"time_outs": truncated & ~terminated}


class FourValues(Ladders):
    """As Brax: its flags are floats, and `key` marks the time limits among the endings."""

    def __init__(self, num_envs, device, key):
        super().__init__(num_envs, device, final="final_obs")
        self.key = key

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        done = (terminated | truncated).float()
        return observation, reward, done, info | {self.key: (truncated & ~terminated).float()}


class Stopwatches:
    """Row i pays 1, 2, 3 and so on for `lengths[i]` steps. It has no reset."""

    single_action_space = spaces.Discrete(2)

    def __init__(self, lengths):
        self.num_envs, self.lengths = len(lengths), torch.tensor(lengths)
        self.age = torch.zeros(self.num_envs)

    def get_observations(self):
        return self.age[:, None]

    def step(self, action):
        age = self.age + 1
        ended = age >= self.lengths
        self.age = age * ~ended
        return self.age[:, None], age, ended, torch.zeros_like(ended), {}


class ResettableStopwatches(Stopwatches):
    def reset(self):
        self.age = torch.zeros(self.num_envs)
        return self.get_observations(), {}


class Spoiled(Ladders):
    """Its flags are floats. At its second step, the value at `place` in the result is None, NaN or a fraction."""

    def __init__(self, num_envs, device, place=None, value=None):
        super().__init__(num_envs, device, final="final_obs")
        self.place, self.value, self.steps = place, value, 0

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        result = [observation["policy"], reward, terminated.float(), truncated.float()]
        self.steps += 1
        if self.steps == 2 and self.place is not None:
            result[self.place] = self.value and torch.full_like(result[self.place], float(self.value))
        return {"policy": result[0]}, *result[1:], info


class Saved(Ladders):
    """With noise from torch's global generator, and a curriculum. Its state_dict may leave something out."""

    def __init__(self, num_envs, device, forgets=None):
        super().__init__(num_envs, device, final="final_obs")
        self.forgets, self.bonus, self.steps = forgets, 0, 0

    def set_progress(self, step, total_steps):
        self.bonus = step / total_steps

    def climb(self, action):
        self.steps += 1
        self.height += torch.rand(self.num_envs, 1, device="cpu").to(self.height.device) * self.bonus
        return super().climb(action)

    def state_dict(self):
        return {name: getattr(self, name) for name in ("height", "age", "steps") if name != self.forgets}

    def load_state_dict(self, state):
        vars(self).update(state)


class OnlyOne(Ladders):
    def __init__(self, num_envs):
        super().__init__(num_envs, "cpu", final="final_obs")
        self.file = open("simulator.lock", "w")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with open("built", "a") as built:
            built.write("x")

    def close(self):
        self.file.close()


class Undeclared(gym.vector.VectorEnv):
    """In NumPy. It resets in the same step, but does not say so."""

    single_observation_space = spaces.Dict({"policy": WIDE})
    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs=1):
        self.num_envs = num_envs
        self.inner = Ladders(num_envs, "cpu")

    def reset(self, *, seed=None, options=None):
        return {"policy": self.inner.reset()[0]["policy"].numpy()}, {}

    def step(self, action):
        observation, *columns, _ = self.inner.step(torch.from_numpy(action))
        return {"policy": observation["policy"].numpy()}, *(column.numpy() for column in columns), {}


class Pauses(Undeclared):
    """It resets on the next step, and can be saved."""

    metadata = {"autoreset_mode": "NextStep"}

    def step(self, action):
        inner = self.inner
        was_over = (inner.height[:, 0] >= 5) | (inner.age == 3)
        terminated, truncated = inner.climb(torch.from_numpy(action))
        inner.restart(was_over)
        columns = (column * ~was_over for column in (inner.reward, terminated, truncated))
        return {"policy": inner.height.numpy()}, *(column.numpy() for column in columns), {}

    def state_dict(self):
        return {"height": self.inner.height, "age": self.inner.age}

    def load_state_dict(self, state):
        vars(self.inner).update(state)


class Clocks:
    """Env i has episodes of 3 + i steps, and random rewards. Its picture is 50 times its age."""

    single_action_space = spaces.Discrete(2)

    def __init__(self, num_envs, render_mode=None, mode="SameStep", form="tensors", fails_at=None):
        self.num_envs, self.render_mode, self.form, self.fails_at = num_envs, render_mode, form, fails_at
        self.autoreset_mode = mode
        self.lengths = 3 + torch.arange(num_envs)
        self.age = torch.zeros(num_envs)
        with open("built", "a") as built:
            built.write(f"{render_mode} ")

    def reset(self, seed=None, env_ids=None):
        self.age[slice(None) if env_ids is None else env_ids] = 0
        return self.age[:, None], {}

    def step(self, action):
        self.age = (self.age + 1) * (self.age < self.lengths)
        ended = self.age == self.lengths
        if self.autoreset_mode == "SameStep":
            self.age = self.age * ~ended
        return self.age[:, None], torch.rand(self.num_envs) + action, ended, torch.zeros_like(ended), {}

    def render(self):
        assert self.render_mode == "rgb_array"
        if self.age[0] == self.fails_at:
            raise RuntimeError("no canvas")
        images = (50 * self.age[:, None, None, None] + torch.rand(self.num_envs, 16, 16, 3)).to(torch.uint8)
        return {"tensors": images, "one": images[0].numpy(), "list": list(images.numpy())}[self.form]


class Bare(gym.Env):
    """As a bare ManiSkill env: a gym.Env with batched spaces, which has no time limit."""

    single_observation_space, single_action_space = WIDE, spaces.Discrete(2)
    auto_reset = False

    def __init__(self, num_envs=1):
        self.num_envs = num_envs
        self.observation_space = gym.vector.utils.batch_space(WIDE, num_envs)
        self.action_space = spaces.MultiDiscrete([2] * num_envs)
        with open("built", "a") as built:
            built.write(f"{num_envs} ")

    def reset(self, seed=None, options=None):
        self.age = torch.zeros(self.num_envs)
        return self.age[:, None], {}

    def step(self, action):
        self.age = self.age + 1
        return self.age[:, None], self.age, self.age < 0, self.age < 0, {}


class TwoSteps(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, self.unwrapped.age >= 2, info


def any_arguments(**kwargs):
    return Pauses(**kwargs)


def one_env(num_envs=1):
    return Ladder()


gym.register("Pauses-v0", vector_entry_point=Pauses)
gym.register(
    "LikeManiSkill-v0",
    entry_point=lambda **kwargs: Bare(**kwargs),
    vector_entry_point=lambda **kwargs: Bare(**kwargs),
    max_episode_steps=2,
    additional_wrappers=(gym.envs.registration.WrapperSpec("TwoSteps", "simulators:TwoSteps", {}),),
)
