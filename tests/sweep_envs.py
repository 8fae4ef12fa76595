"""Envs for the tests of launchers."""

import os
from pathlib import Path

from toy_envs import Counter


class Signalled(Counter):
    """At its step 21, sends its own process the signal whose number is in a file named `signal`, once."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 21 and (order := Path("signal")).exists():
            number = int(order.read_text())
            order.unlink()
            os.kill(os.getpid(), number)
        return super().step(action)
