"""The replay buffer: uniform or prioritised, with n-step returns. It holds one agent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rltrain.engine.randomness import Random
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors, copy_into
from rltrain.replay.frames import Frames
from rltrain.replay.priorities import SumTree
from rltrain.replay.ring import Chunks, Columns, Ring, bytes_per_row
from rltrain.replay.rollout import Rollout
from rltrain.spaces.agents import Spaces
from rltrain.system.machine import allowed_memory

MIN_PRIORITY = 1e-6
# What a buffer may take of main memory, and of a GPU's free memory.
HOST_SHARE, DEVICE_SHARE = 0.9, 0.7


class Transitions(NamedTuple):
    """A batch, without the agent axis. The value target is `reward + discount · V(successor)`."""

    observation: Tensors
    action: Tensor
    reward: Tensor  # discounted and summed over up to n steps
    discount: Tensor  # γ to the power of the steps taken; 0 after a termination
    next_observation: Tensors
    weight: Tensor  # the importance weight


class Layout:
    """The columns of a buffer, and so its size, before anything is allocated."""

    def __init__(self, spaces: Spaces, size: int, num_envs: int) -> None:
        self.capacity = size // num_envs * num_envs
        # An episode's first stack takes extra frames. Where this spare room runs out, the oldest steps go early.
        self.frame_capacity = self.capacity + self.capacity // 128 + 8 * num_envs * spaces.frame_stack
        self.steps: Columns = {
            "action": ((spaces.action_size,), torch.float32 if spaces.continuous else torch.int64),
            "reward": ((), torch.float32),
            "terminated": ((), torch.bool),
            "follows": ((), torch.bool),  # whether the step continues the episode of its env's previous one
        }
        self.images: dict[str, tuple[Columns, int]] = {}
        self.fields = list(spaces.fields)
        for name, (shape, numpy_type) in spaces.fields.items():
            dtype = torch.from_numpy(np.empty(0, numpy_type)).dtype
            if name in spaces.image_shapes:
                stack = spaces.frame_stack if shape[0] % spaces.frame_stack == 0 else 1
                self.images[name] = {"frame": ((shape[0] // stack, *shape[1:]), dtype)}, stack
                self.steps[name] = ((2 * stack,), torch.int32)
            else:
                self.steps[name] = self.steps[f"next_{name}"] = (shape, dtype)
        frame_bytes = sum(bytes_per_row(columns) for columns, _ in self.images.values())
        self.bytes = self.capacity * bytes_per_row(self.steps) + self.frame_capacity * frame_bytes

    def check_memory(self) -> None:
        if self.bytes > HOST_SHARE * allowed_memory():
            raise InputError(
                f"the replay buffer needs {self.bytes / 1e9:,.1f} GB, but this process may use "
                f"{allowed_memory() / 1e9:,.1f} GB of memory in all. Lower algo.buffer_size."
            )

    def home(self, device: torch.device) -> torch.device:
        fits = device.type != "cuda" or self.bytes < DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]
        return device if fits else torch.device("cpu")


class Replay:
    """Steps are numbered in the order they came, every env's in turn, so step n + num_envs is the one after n.

    With a `priority_exponent`, sampling is prioritised. `notes` are columns that their owner fills in later.
    """

    def __init__(
        self,
        spaces: Spaces,
        size: int,
        num_envs: int,
        device: torch.device,
        priority_exponent: float | None = None,
        notes: tuple[str, ...] = (),
    ) -> None:
        layout = Layout(spaces, size, num_envs)
        self.num_envs, self.capacity, self.fields = num_envs, layout.capacity, layout.fields
        self.device, self.home, self.exponent = device, layout.home(device), priority_exponent
        self.steps = Ring(self.capacity, layout.steps, self.home)
        self.frames = {
            name: Frames(layout.frame_capacity, columns, stack, num_envs, self.home)
            for name, (columns, stack) in layout.images.items()
        }
        # For each image and each step of all envs, the oldest frame that it refers to.
        self.oldest_frame = {name: np.zeros(self.capacity // num_envs, np.int64) for name in self.frames}
        self.oldest = 0
        self.newest = torch.tensor(-1, device=self.home)  # a tensor, so that `transitions` can be compiled
        self.continuing = torch.zeros(num_envs, dtype=torch.bool, device=self.home)
        self.priorities = None if priority_exponent is None else SumTree(self.capacity, self.home)
        self.top_priority = torch.ones((), device=self.home)
        self.notes = {name: torch.zeros(self.capacity, device=self.home) for name in notes}

    def __len__(self) -> int:
        return self.steps.written - self.oldest

    def add(self, rollout: Rollout, ready: bool = True) -> None:
        """Store a rollout. Steps that are not `ready` are not drawn by priority until they are `release`d."""
        first = self.steps.written
        continuing = ~rollout.done[..., 0].to(self.home)
        rows = {"action": rollout.action, "reward": rollout.reward, "terminated": rollout.terminated}
        for name in self.fields:
            if name not in self.frames:
                rows[name], rows[f"next_{name}"] = rollout.observation[name], rollout.next_observation[name]
        rows = {name: column.flatten(0, 2) for name, column in rows.items()}
        rows["follows"] = torch.cat([self.continuing, continuing[:-1].flatten()])
        self.continuing = continuing[-1]
        for name, frames in self.frames.items():
            pairs = zip(rollout.observation[name][:, :, 0], rollout.next_observation[name][:, :, 0])
            numbers = np.stack([frames.add(*pair) for pair in pairs])
            rows[name] = torch.as_tensor(numbers % frames.capacity).flatten(0, 1)
            self.oldest_frame[name].put(first // self.num_envs + np.arange(len(numbers)), numbers.min((1, 2)), "wrap")
        self.steps.append(rows)
        self.newest.fill_(self.steps.written - 1)

        overwritten = self.oldest = max(self.oldest, self.steps.written - self.capacity)
        while len(self) and self._lost_a_frame(self.oldest):
            self.oldest += self.num_envs
        if self.priorities is not None:
            self.priorities[self._places(first, self.steps.written)] = self.top_priority * ready
            if self.oldest > overwritten:
                self.priorities[self._places(overwritten, self.oldest)] = self.top_priority * 0

    def _lost_a_frame(self, number: int) -> bool:
        row = number % self.capacity // self.num_envs
        return any(self.oldest_frame[name][row] < ring.written - ring.capacity for name, ring in self.frames.items())

    def _places(self, start: int, stop: int, stride: int = 1) -> Tensor:
        return torch.arange(start, stop, stride, device=self.home) % self.capacity

    def episode_ending_at(self, number: int) -> Tensor:
        """The places, in order, of the stored steps of the episode whose last step has this number."""
        start = min(number, self.oldest + number % self.num_envs)
        indices = self._places(start, number + 1, self.num_envs)
        beginnings = (~self.steps.columns["follows"][indices]).nonzero()
        return indices[int(beginnings[-1]) :] if len(beginnings) else indices

    def release(self, indices: Tensor) -> None:
        assert self.priorities is not None
        self.priorities[indices] = self.top_priority

    def end_episodes(self) -> None:
        """The envs were restarted: the next steps do not follow the stored ones."""
        self.continuing = torch.zeros_like(self.continuing)

    def draw(self, count: int, random: Random, beta: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
        """Places, and their importance weights (N·P)^−β, scaled so that the batch's largest is 1."""
        if self.priorities is None:
            indices = random.integers(self.oldest, self.steps.written, count).to(self.home) % self.capacity
            return indices, torch.ones(count, device=self.device)
        indices = self.priorities.sample(random.uniform(count).to(self.home))
        priority = self.priorities[indices].to(self.device)
        return indices, (priority.min() / priority) ** beta

    def prioritize(self, indices: Tensor, error: Tensor) -> None:
        if self.priorities is not None and self.exponent is not None:
            # A NaN loss is reported by name elsewhere; here it must not break the tree first.
            priority = (error.to(self.home).nan_to_num(0, 0, 0).abs() + MIN_PRIORITY) ** self.exponent
            self.priorities[indices] = priority
            self.top_priority = torch.maximum(self.top_priority, priority.max())

    def read(self, name: str, indices: Tensor) -> Tensor:
        column = self.notes[name] if name in self.notes else self.steps.columns[name]
        return column.index_select(0, indices).to(self.device)

    def observations(self, indices: Tensor, next_observation: bool = False) -> Tensors:
        found = {}
        for name in self.fields:
            if name in self.frames:
                both = self.steps.columns[name].index_select(0, indices).chunk(2, dim=1)
                found[name] = self.frames[name].read(both[next_observation]).flatten(1, 2).to(self.device)
            else:
                found[name] = self.read(f"next_{name}" if next_observation else name, indices)
        return found

    def transitions(
        self, indices: Tensor, weight: Tensor, gamma: float, n_step: int, scale_reward: Callable[[Tensor], Tensor]
    ) -> Transitions:
        """A window stops early at its episode's end, and at the newest step."""
        columns = self.steps.columns
        reward, last, discount = scale_reward(self.read("reward", indices)), indices, torch.full_like(weight, gamma)
        if n_step > 1:
            offsets = torch.arange(1, n_step, device=self.home) * self.num_envs
            later = (indices[:, None] + offsets) % self.capacity
            is_stored = offsets <= ((self.newest - indices) % self.capacity)[:, None]
            inside = (is_stored & columns["follows"][later]).cumprod(1)
            last = (indices + inside.sum(1) * self.num_envs) % self.capacity
            rewards = scale_reward(torch.where(inside > 0, columns["reward"][later], 0).to(self.device))
            reward = reward + (rewards * gamma ** torch.arange(1, n_step, device=self.device)).sum(1)
            discount = discount * gamma ** inside.sum(1).to(self.device)
        discount = discount * ~self.read("terminated", last)
        observation, next_observation = self.observations(indices), self.observations(last, next_observation=True)
        return Transitions(observation, self.read("action", indices), reward, discount, next_observation, weight)

    def _changing(self) -> dict[str, Any]:
        """The small parts that change after they are written, and so are saved whole each time."""
        return {
            "continuing": self.continuing,
            "top_priority": self.top_priority,
            "priorities": tuple(self.priorities.levels) if self.priorities else (),
            "notes": self.notes,
            "oldest_frame": {name: torch.from_numpy(numbers) for name, numbers in self.oldest_frame.items()},
            "latest": {name: torch.from_numpy(frames.latest) for name, frames in self.frames.items()},
        }

    def save(self, chunks: Chunks) -> dict[str, Any]:
        rings = {name: ring.save(chunks) for name, ring in {"steps": self.steps, **self.frames}.items()}
        return {"rings": rings, "oldest": self.oldest, "changing": self._changing()}

    def load(self, state: dict[str, Any], chunks: Chunks) -> None:
        for name, ring in {"steps": self.steps, **self.frames}.items():
            ring.load(state["rings"][name], chunks)
        self.oldest = state["oldest"]
        self.newest.fill_(self.steps.written - 1)
        copy_into(self._changing(), state["changing"])
