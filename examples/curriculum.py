"""A callback that starts the agent near the goal, and moves the start back whenever it has learned the way.

rltrain algo=ppo env=maze:Maze callbacks.back._target_=curriculum:StartFurtherBack algo.entropy_coef=0.05

Evaluation's envs are not called, so the score is always that of the whole maze.
"""

import rltrain


class StartFurtherBack(rltrain.Callback):
    def __init__(self, threshold=0.8):
        self.threshold = threshold
        self.distance = 1

    def on_start(self, run):
        run.envs.call("set_distance", self.distance)

    def on_rollout(self, run, rollout):
        episodes = rollout.done.sum()
        if episodes and rollout.terminated.sum() / episodes >= self.threshold:
            self.distance, *_ = run.envs.call("set_distance", self.distance + 1)
        run.log("curriculum/distance", self.distance)
