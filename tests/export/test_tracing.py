"""Exporting a user's encoder that asks for the size of its batch."""

import numpy as np
import onnxruntime
import torch
from harness import SMALL, train

import rltrain


class Halves(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(2, 4)

    def forward(self, inputs):
        return self.layer(inputs["vector"].view(len(inputs["vector"]), 2, 2)).mean(1)


class Loops(Halves):
    def forward(self, inputs):
        return torch.stack([self.layer(inputs["vector"][row, :2]) for row in range(len(inputs["vector"]))])


def export(name, cli):
    train(f"{SMALL['a2c']} env=CartPole network={__name__}:{name} total_steps=16 eval.episodes=0 run_dir=r")
    return cli("export r trust=true")


def test_len_leaves_the_batch_size_free(cli):
    assert export("Halves", cli).code == 0
    batch = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("r/policy.onnx").run(["action"], {"observation": batch})
    assert actions.tolist() == rltrain.load("r", trust=True).act_batch(batch).tolist()


def test_a_loop_over_the_batch_is_refused_with_the_reason(cli):
    assert "turns the batch size into a Python number" in export("Loops", cli).err
