"""Decides whether a policy plays clearly better by sampling its actions than by taking the greedy ones."""

from collections.abc import Callable
from dataclasses import dataclass

from rltrain.envs.vector import Episode
from rltrain.evaluation.significance import Sample

# A lead is the sampled mean score minus the greedy one, in standard errors.
CLEAR_LEAD = 3.0
PROMISING_LEAD = 1.0
CERTAIN_LEAD = 6.0
MOST_ROUNDS = 4


@dataclass(frozen=True)
class SamplingTrial:
    # This plays an evaluation, given whether it is deterministic and the round's number, which picks the episodes.
    play: Callable[[bool, int], list[Episode]]
    scores: Callable[[list[Episode]], list[float]]  # one for each episode, and higher is better
    training: list[Episode]  # the latest training episodes, whose actions were sampled

    def is_promising(self, greedy: list[Episode]) -> bool:
        """Return whether the training episodes, which cost nothing extra, suggest that sampling is better."""
        return self._lead(self.training, greedy) > PROMISING_LEAD

    def can_decide(self, greedy: list[Episode]) -> bool:
        """Return whether there are enough episodes to tell a lead from noise."""
        return self._sample(greedy).is_large_enough or self._sample(self.training).is_large_enough

    def run(self, greedy: list[Episode]) -> tuple[list[Episode], bool]:
        """Return the sampled episodes that match the `greedy` ones, and whether sampling is clearly better.

        A run repeats this test many times, so a lead that is less than certain must hold through further rounds.
        """
        first = sampled = self.play(False, 0)
        for number in range(1, MOST_ROUNDS if self._sample(greedy).is_large_enough else 1):
            if not PROMISING_LEAD < self._lead(sampled, greedy) <= CERTAIN_LEAD:
                break
            greedy = greedy + self.play(True, number)
            sampled = sampled + self.play(False, number)
        return first, self._lead(sampled, greedy) > CLEAR_LEAD

    def _sample(self, episodes: list[Episode]) -> Sample:
        return Sample.of(self.scores(episodes))

    def _lead(self, sampled: list[Episode], greedy: list[Episode]) -> float:
        """Return Welch's t. A sample with too few episodes is assumed to vary at least as much as training's do."""
        training = self._sample(self.training)
        sides = [self._sample(sampled), self._sample(greedy)]
        if not (training.is_large_enough or all(side.is_large_enough for side in sides)):
            return 0.0
        sampled_scores, greedy_scores = (
            side if side.is_large_enough else side._replace(std=max(side.std, training.std)) for side in sides
        )
        if training.is_large_enough:  # training samples too, and may have met a rare penalty that these missed
            sampled_scores = sampled_scores._replace(std=max(sampled_scores.std, training.std))
        return sampled_scores.lead_over(greedy_scores)
