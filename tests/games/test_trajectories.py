"""A seat's transition runs from its move to its own next turn."""

from itertools import pairwise

import pytest
import torch
from harness import Parts

from rltrain.errors import InputError
from rltrain.games import trajectories

PLAIN = "env.num_envs=1 wrappers=none network.hidden=[8] eval.episodes=0"
FIXED = f"algo=ppo env=game_envs:Fixed {PLAIN} algo.batch_size=4"


def transitions(rollout):
    """Each as (seat, move, reward, how it ended, and the next observation unless it terminated)."""
    columns = (rollout.observation["observation"], rollout.next_observation["observation"])
    columns += rollout.reward, rollout.terminated, rollout.truncated
    flat = [column.transpose(0, 1).flatten(0, 2).tolist() for column in columns]
    return [
        (*map(int, seen), reward, "end" if ended else "cut" if cut else "", None if ended else tuple(map(int, later)))
        for seen, later, reward, ended, cut in zip(*flat)
    ]


def test_the_advantages_of_a_won_game():
    """The moves are A, B, A, and A wins. With V = 0, γ = ½ and λ = 1, they are 0.5, −1 and 1."""
    parts = Parts(f"{FIXED} algo.horizon=3 algo.gamma=0.5 algo.gae_lambda=1")
    for parameter in parts.algorithm.network.value_head.parameters():
        parameter.data.zero_()
    rollout = parts.collect()
    moves = rollout.observation["observation"][:, 0, 0, 1]
    assert parts.compute_advantages(rollout).advantage.flatten()[moves.argsort()].tolist() == [0.5, -1, 1]


def test_the_loser_is_paid_and_the_next_observation_is_the_seats_own():
    assert transitions(Parts(f"{FIXED} algo.horizon=3").collect()) == [
        (0, 0, 0, "", (0, 2)),
        (0, 2, 1, "end", None),
        (1, 1, -1, "end", None),
    ]


def test_extra_turns_and_rewards_while_a_seat_waits():
    rewards = "[{a:1,b:10},{a:2,b:20},{a:4,b:40},{a:8,b:80},{a:16,b:160}]"
    parts = Parts(f"{FIXED} algo.horizon=5 env.kwargs.order=aabba env.kwargs.rewards={rewards} env.kwargs.ante={{a:7}}")
    assert transitions(parts.collect()) == [
        (0, 0, 1, "", (0, 1)),
        (0, 1, 2 + 4 + 8, "", (0, 4)),
        (0, 4, 16, "end", None),
        (1, 2, 40, "", (1, 3)),
        (1, 3, 80 + 160, "end", None),
    ]
    # What came before a seat's first move belongs to no transition, but to its return.
    (game,) = parts.collector.take_episodes()
    assert game.returns in ([7 + 31], [310]) and game.length == 5


def test_a_seat_that_never_moves_and_one_that_leaves_early():
    parts = Parts(f"{FIXED} algo.horizon=2 env.kwargs.order=a env.kwargs.rewards=[{{a:1,b:-1}}]")
    assert transitions(parts.collect()) == [(0, 0, 1, "end", None)] * 2
    game = "env.kwargs.order=abcac env.kwargs.leaves={b:3} env.kwargs.rewards=[{},{},{b:-1},{},{c:1}]"
    assert transitions(Parts(f"{FIXED} algo.horizon=5 {game}").collect()) == [
        (1, 1, -1, "end", None),
        (0, 0, 0, "", (0, 3)),
        (0, 3, 0, "end", None),
        (2, 2, 0, "", (2, 4)),
        (2, 4, 1, "end", None),
    ]


def test_a_game_that_is_over_before_its_first_move():
    parts = Parts(f"{FIXED} env=game_envs:Walkover algo.horizon=60".replace("env=game_envs:Fixed", ""))
    assert {reward for _, _, reward, *_ in transitions(parts.collect())} == {-1, 0, 1}
    assert {abs(game.returns[0]) for game in parts.collector.take_episodes()} == {1, 3}


def test_a_time_limit_pays_every_seat_and_bootstraps_from_its_own_view():
    game = "env.kwargs.order=ababab env.kwargs.rewards=[{},{},{a:3,b:5}] env.max_episode_steps=3"
    assert transitions(Parts(f"{FIXED} algo.horizon=3 {game}").collect()) == [
        (0, 0, 0, "", (0, 2)),
        (0, 2, 3, "cut", (0, 3)),
        (1, 1, 5, "cut", (1, 3)),
    ]


@pytest.mark.parametrize("algo", ["ppo algo.batch_size=4", "dqn algo.buffer_size=500"])
def test_rollouts_hold_every_move_once_and_in_order(algo, monkeypatch):
    monkeypatch.setattr(trajectories, "LONGEST_TRAJECTORY", 4)
    parts = Parts(
        f"algo={algo} env=game_envs:Fixed {PLAIN} env.num_envs=3 algo.horizon=5 env.kwargs.order=aabaabaabaab"
    )
    rollouts = [transitions(parts.collect()) for _ in range(12)]
    for env in range(3):
        column = [each for rollout in rollouts for each in rollout[5 * env :][:5]]
        assert all(following[:2] == later for (*_, ending, later), following in pairwise(column) if not ending)
    counts = [sum(each[1] == move for rollout in rollouts for each in rollout) for move in range(12)]
    assert sum(counts) == 180 and max(counts) - min(counts) <= 6


def test_an_on_policy_rollout_has_fresh_moves_however_long_the_game():
    parts = Parts(f"{FIXED} algo.horizon=6 env.kwargs.order={'ab' * 50}")
    assert [sorted(move for _, move, *_ in transitions(parts.collect())) for _ in range(2)] == [
        [0, 1, 2, 3, 4, 5],
        [6, 7, 8, 9, 10, 11],
    ]


def test_a_frozen_opponents_moves_are_not_learned_from():
    for opponent in ("past", "random"):
        parts = Parts(f"{FIXED} algo.horizon=30 env.opponents={opponent} env.kwargs.order=ab env.kwargs.rewards=[]")
        seats = [seat for seat, *_ in transitions(parts.collect())]
        assert len(parts.collector.take_episodes()) == 30 and 5 < sum(seats) < 25


@pytest.mark.parametrize("network", ["gru", "lstm"])
def test_learning_unrolls_each_seats_own_hidden_state_across_rollouts(network):
    sizes = "env.num_envs=3 algo.horizon=8 network.memory.size=4 network.memory.sequence_length=4"
    parts = Parts(f"{FIXED} network={network} {sizes} env.kwargs.order=abbabaababbab")
    algorithm = parts.algorithm
    for _ in range(3):
        rollout = parts.collect()
        samples = parts.compute_advantages(rollout)
        acted_from = {name: torch.stack([state[name] for state in rollout.states]) for name in rollout.state}
        torch.testing.assert_close(samples.state, acted_from)
        sequences = algorithm.sequences(samples)
        torch.testing.assert_close(algorithm.predict(sequences).value, sequences.value)
        is_first_move = rollout.observation["observation"][..., 1] < 2
        assert torch.equal((acted_from["previous_action"] == 0).all(-1), is_first_move)
        assert not acted_from["actor"][is_first_move].any() and acted_from["actor"].any()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("env=game_envs:NeverLeaves", "still in the game after its last turn.*_was_dead_step"),
        ("env=game_envs:LeavesAtOnce", "a left `agents` with no last turn"),
        ("env=game_envs:Unlike", r"action space is Discrete\(2\) for a and Discrete\(3\) for b"),
        ("env=CartPole env.opponents=self", "has one agent"),
        ("env=game_envs:Hands eval.opponents=random", "not a game.*env.opponents=self"),
        ("env=game_envs:Nim constraints.cost=1", "constraints cannot be used in a game"),
        ("env=game_envs:Nim algo.teacher=game_envs:perfect", "algo.teacher cannot be used in a game"),
        ("env=simple_spread env.kwargs.continuous_actions=true env.opponents=self algo.gsde=true", "gSDE holds"),
        ("env=game_envs:Nim algo=qmix", "each seat plays for itself. These do: a2c, c51"),
        (
            "env=game_envs:Nim env.opponents=game_envs:cheat",
            "game_envs:cheat returned 1, which the action mask forbids",
        ),
    ],
)
def test_what_cannot_be_played(line, message):
    with pytest.raises(InputError, match=message):
        Parts(f"{line} env.num_envs=2 algo.horizon=64 network.hidden=[8]").collect()
