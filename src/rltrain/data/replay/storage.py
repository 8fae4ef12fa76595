"""Stores past steps, for replay buffers and datasets. Samplers decide what is read from it."""

import zlib
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rltrain.data.replay.frames import Frames
from rltrain.data.replay.ring import Chunks, Columns, Ring, bytes_per_row
from rltrain.data.rollout import Rollout, Steps
from rltrain.envs.batched.values import torch_type
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors, copy_into, tree_map
from rltrain.runtime.transfers import all_to_device, host_copy, send
from rltrain.spaces.agents import Field, Spaces
from rltrain.system.machine import allowed_memory

# A storage may use these shares of main memory and of a GPU's free memory. A resumed one may use more of the GPU.
HOST_SHARE = 0.9
DEVICE_SHARE = 0.7
RESUMED_DEVICE_SHARE = 0.9
# Before torch 2.14, index_select on MPS gives zeros for whatever lies past this many elements.
MPS_MAX_BYTES = 2**31

# These column names are stored in checkpoints. The first two are prefixes.
INFO = "info."
HIDDEN_STATE = "carried."
CONTINUES_EPISODE = "follows"  # whether a step belongs to the same episode as its env's previous step

# A storage lives either on the learning device, whichever that is, or apart from it in main memory.
Placement = Literal["device", "host"]


class StorageLayout:
    """Describes the columns of a storage, and so its size, before anything is allocated.

    `fields` are the observation fields to keep (by default, all). A `lossless` storage has room for `size` steps even
    if they share no image frames. `state_sizes` are the widths of a recurrent actor's hidden state.
    """

    def __init__(
        self,
        spaces: Spaces,
        size: int,
        num_envs: int,
        fields: Mapping[str, Field] | None = None,
        lossless: bool = False,
        state_sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.fields = spaces.fields if fields is None else fields
        self.state_sizes = state_sizes or {}
        self.num_envs = num_envs
        self.num_agents = agents = spaces.num_agents
        self.capacity = size // num_envs * num_envs
        # An episode's first frame stack needs extra frames. If this spare room runs out, the oldest steps are dropped.
        spare = self.capacity // 128 + 8 * num_envs * spaces.frame_stack
        self.frame_capacity = agents * (2 * spaces.frame_stack * self.capacity if lossless else self.capacity + spare)
        self.steps: Columns = {
            "action": ((agents, spaces.action_size), torch_type(spaces.action_field.dtype)),
            "reward": ((agents,), torch.float32),
            "terminated": ((agents,), torch.bool),
            CONTINUES_EPISODE: ((), torch.bool),
        }
        if state_sizes and spaces.has_idle_steps:  # a sampled sequence cannot skip idle steps, so it has to mask them
            self.steps["valid"] = ((agents,), torch.bool)
        self.steps |= {HIDDEN_STATE + name: ((agents, size), torch.float32) for name, size in self.state_sizes.items()}
        self.images: dict[str, tuple[Columns, int]] = {}
        image_fields = {part.field for part in spaces.images}
        for name, (shape, dtype) in self.fields.items():
            if name in image_fields:
                stack = spaces.frame_stack if shape[0] % spaces.frame_stack == 0 else 1
                self.images[name] = {"frame": ((shape[0] // stack, *shape[1:]), torch_type(dtype))}, stack
                self.steps[name] = ((agents, 2 * stack), torch.int32)
            else:
                self.steps[name] = self.steps[f"next_{name}"] = ((agents, *shape), torch_type(dtype))
        frame_bytes = sum(bytes_per_row(columns) for columns, _ in self.images.values())
        self.bytes = self.capacity * bytes_per_row(self.steps) + self.frame_capacity * frame_bytes

    def check_memory(self) -> None:
        if self.bytes > HOST_SHARE * allowed_memory():
            raise InputError(
                f"the replay buffer needs {self.bytes / 1e9:,.1f} GB, but this process may use "
                f"{allowed_memory() / 1e9:,.1f} GB of memory in all. Lower algo.buffer_size."
            )

    def choose_device(self, learning_device: torch.device, saved: Placement | None = None) -> torch.device:
        """Choose where to keep the storage. Prefer the `saved` placement, since only one on the device is compiled."""
        fits = True
        if learning_device.type == "cuda":
            share = RESUMED_DEVICE_SHARE if saved == "device" else DEVICE_SHARE
            fits = self.bytes < share * torch.cuda.mem_get_info(learning_device)[0]
        elif learning_device.type == "mps":
            fits = self.bytes <= MPS_MAX_BYTES or torch.__version__ >= "2.14"
        return learning_device if fits and saved != "host" else torch.device("cpu")


class Storage:
    """Holds steps in the order they arrived, env by env, so step n + num_envs is the successor of step n.

    Step n is at index n % capacity, with all its agents. Indices and steps live on `device`, and reads return tensors
    on `learning_device`. To load a checkpoint, pass that checkpoint's `placement`.
    """

    def __init__(
        self, layout: StorageLayout, learning_device: torch.device, placement: Placement | None = None
    ) -> None:
        self.num_envs = layout.num_envs
        self.num_agents = layout.num_agents
        self.capacity = layout.capacity
        self.state_names = list(layout.state_sizes)
        self.fields = list(layout.fields)
        self.learning_device = learning_device
        self.device = layout.choose_device(learning_device, placement)
        self.steps = Ring(self.capacity, layout.steps, self.device)
        self.validity_column = "valid" if "valid" in layout.steps else "alive"  # without either, every step is valid
        self.frames = {
            name: Frames(layout.frame_capacity, columns, stack, self.num_envs * layout.num_agents, self.device)
            for name, (columns, stack) in layout.images.items()
        }
        # For each image field and each step of the batch of envs, this is the oldest frame that the step uses.
        self.oldest_frame = {name: np.zeros(self.capacity // self.num_envs, np.int64) for name in self.frames}
        self.oldest = 0  # the number of the oldest step that still has all its frames
        self.newest = torch.tensor(-1, device=self.device)  # a tensor, so that a sampler can be compiled
        self.continuing = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)

    def __len__(self) -> int:
        return self.written - self.oldest

    @property
    def written(self) -> int:
        """The number of steps that were ever added."""
        return self.steps.written

    @property
    def placement(self) -> Placement:
        return "device" if self.device == self.learning_device else "host"

    def add(self, rollout: Rollout) -> None:
        if self.placement == "host":
            rollout = tree_map(host_copy, rollout)
        continuing = ~(rollout.terminated.to(self.device) | rollout.truncated.to(self.device)).all(-1)
        rows = {"action": rollout.action, "reward": rollout.reward, "terminated": rollout.terminated}
        rows |= {INFO + name: column for name, column in rollout.info.items()}
        if rollout.valid is not None and "valid" in self.steps.columns:
            rows["valid"] = rollout.valid
        for name in self.state_names:
            rows[HIDDEN_STATE + name] = torch.stack([state[name] for state in rollout.states])
        for name in self.fields:
            if name in self.frames:
                rows[name] = self._add_frames(name, rollout)
            else:
                rows[name] = rollout.observation[name]
                rows[f"next_{name}"] = rollout.next_observation[name]
        rows = {name: column.flatten(0, 1) for name, column in rows.items()}
        rows[CONTINUES_EPISODE] = torch.cat([self.continuing, continuing[:-1].flatten()])
        self.continuing = continuing[-1]
        self.steps.append(rows)
        self.newest.fill_(self.written - 1)

        self.oldest = max(self.oldest, self.written - self.capacity)
        while len(self) and self._lost_a_frame(self.oldest):
            self.oldest += self.num_envs

    def _add_frames(self, name: str, rollout: Rollout) -> Tensor:
        """Store an image field's new frames, and return every frame's index: [steps, envs, agents, 2 × stack]."""
        frames = self.frames[name]
        images = (host_copy(side[name]).flatten(1, 2) for side in (rollout.observation, rollout.next_observation))
        by_step, new = zip(*(frames.number(*pair) for pair in zip(*images)))
        numbers = np.stack(by_step)
        rows = self.written // self.num_envs + np.arange(len(numbers))
        self.oldest_frame[name].put(rows, numbers.min((1, 2)), "wrap")
        new_rows = [{"frame": new_frames} for new_frames in new]
        *new_on_device, indices = all_to_device([*new_rows, {name: numbers % frames.capacity}], self.device)
        for row in new_on_device:
            frames.append(row)
        return indices[name].unflatten(1, (self.num_envs, -1))

    def _lost_a_frame(self, number: int) -> bool:
        row = number % self.capacity // self.num_envs
        return any(self.oldest_frame[name][row] < ring.written - ring.capacity for name, ring in self.frames.items())

    def end_episodes(self) -> None:
        """Record that the envs were restarted, so that the next steps begin new episodes."""
        self.continuing = torch.zeros_like(self.continuing)

    def indices(self, start: int, stop: int, stride: int = 1) -> Tensor:
        """Return the indices of the steps whose numbers are in this range."""
        return torch.arange(start, stop, stride, device=self.device) % self.capacity

    def read(self, name: str, indices: Tensor) -> Tensor:
        """Return a column at `indices` [batch], as [batch, agents, ...]."""
        return send(self.steps.columns[name].index_select(0, indices), self.learning_device)

    def valid(self, indices: Tensor) -> Tensor | None:
        """Return which of these steps are valid transitions, as [batch, agents], or None if all of them are."""
        return self.read(self.validity_column, indices) if self.validity_column in self.steps.columns else None

    def gather(self, indices: Tensor) -> Steps:
        """Return the steps at `indices`, which has two axes."""
        flat = indices.flatten()
        action, reward, terminated = (self.read(name, flat) for name in ("action", "reward", "terminated"))
        observation = self.observations(flat)
        next_observation = self.next_observations(flat)
        steps = Steps(observation, action, reward, terminated, next_observation, self.info(flat), self.valid(flat))
        return tree_map(lambda tensor: tensor.unflatten(0, indices.shape), steps)

    def info(self, indices: Tensor) -> Tensors:
        """Return the info entries that the algorithm requested, as [batch, agents, ...]. Missing ones are NaN."""
        names = sorted(name for name in self.steps.columns if name.startswith(INFO))
        return {name.removeprefix(INFO): self.read(name, indices) for name in names}

    def hidden_state(self, indices: Tensor) -> Tensors:
        """Return the actor's hidden state before these steps, as [batch, agents, size]."""
        return {name: self.read(HIDDEN_STATE + name, indices) for name in self.state_names}

    def observations(self, indices: Tensor, is_next: bool = False) -> Tensors:
        """Return the observations before these steps, or after them if `is_next`, as [batch, agents, ...]."""
        fields = {}
        for name in self.fields:
            if name in self.frames:
                before, after = self.steps.columns[name].index_select(0, indices).chunk(2, dim=-1)
                frames = self.frames[name].read(after if is_next else before)
                fields[name] = send(frames.flatten(2, 3), self.learning_device)
            else:
                fields[name] = self.read(f"next_{name}" if is_next else name, indices)
        return fields

    def next_observations(self, indices: Tensor) -> Tensors:
        return self.observations(indices, is_next=True)

    def _rings(self) -> dict[str, Ring]:
        return {"steps": self.steps, **self.frames}

    def _bookkeeping(self) -> dict[str, Any]:
        """Return the small tensors that change in place, and so are saved whole in every checkpoint."""
        return {
            "continuing": self.continuing,
            "oldest_frame": {name: torch.from_numpy(numbers) for name, numbers in self.oldest_frame.items()},
            "latest": {name: torch.from_numpy(frames.latest) for name, frames in self.frames.items()},
        }

    def checksum(self) -> int:
        total = 0
        for ring in self._rings().values():
            for column in ring.columns.values():
                total = zlib.crc32(column[: ring.written].numpy(force=True).data, total)
        return total

    def save(self, chunks: Chunks) -> dict[str, Any]:
        rings = {name: ring.save(chunks) for name, ring in self._rings().items()}
        return {"rings": rings, "oldest": self.oldest, "placement": self.placement} | self._bookkeeping()

    def load(self, state: dict[str, Any], chunks: Chunks) -> None:
        for name, ring in self._rings().items():
            ring.load(state["rings"][name], chunks)
        self.oldest = state["oldest"]
        self.newest.fill_(self.written - 1)
        copy_into(self._bookkeeping(), state)

    def why_inexact(self, state: dict[str, Any]) -> str | None:
        """Return why sampling may differ from that of the run which saved `state`, or None if it will not."""
        saved = state["placement"]
        if saved == self.placement or self.learning_device.type == "cpu":
            return None
        if saved is None:
            return "this checkpoint does not say whether the replay buffer was on the device"
        return f"the replay buffer was on the {saved}, now on the {self.placement}"


def saved_placement(replay: dict[str, Any] | None) -> Placement | None:
    """Return the placement in a `ReplayBuffer`'s saved state, or None if the state has none."""
    return replay["storage"]["placement"] if replay else None
