"""Whole runs on games: what they learn, how they are scored, and that they resume."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from game_envs import nim_view, perfect
from harness import Parts, assert_resumes_exactly, read_checkpoint, rows, slow, summary, train, weights_after_two_legs
from simulated_device import simulate

import rltrain
from rltrain.games.opponents import POOL_SIZE

NIM = "env=game_envs:Nim network.hidden=[32]"
TINY = "env.num_envs=2 algo.horizon=8 algo.batch_size=8 network.hidden=[8] eval.episodes=4"
REPLAY = "algo.warmup_steps=20 algo.buffer_size=100"
GRU = "network=gru network.memory={size:4,sequence_length:4,burn_in:2}"


@pytest.mark.parametrize(
    "line",
    [
        "algo=ppo total_steps=4000 env.num_envs=16 algo.lr=3e-3",
        "algo=a2c total_steps=6000 env.num_envs=8 algo.lr=3e-3 env.opponents=[self,past]",
        "algo=dqn total_steps=2500 algo.target_every=100 algo.updates_per_step=0.1 algo.lr=5e-3 algo.n_step=1",
        slow("algo=pqn total_steps=6000 algo.lr=5e-3"),
        slow("algo=rainbow total_steps=4000"),
    ],
)
def test_self_play_solves_nim(line):
    train(f"{NIM} {line} run_dir=r")
    policy = rltrain.load("r")
    winnable = [nim_view(stones) for stones in (1, 2, 4, 5, 7)]
    assert [policy.act(view, deterministic=True) for view in winnable] == [0, 1, 0, 1, 0]
    assert summary("r")["deterministic"] == ("ppo" not in line and "a2c" not in line)


@pytest.mark.parametrize(
    "line",
    [
        "algo=ppo total_steps=8000 env.num_envs=16 algo.lr=5e-3 algo.entropy_coef=0.01",
        slow("algo=dqn total_steps=8000 algo.updates_per_step=0.1 algo.lr=5e-3 algo.batch_size=128"),
    ],
)
def test_a_recurrent_player_remembers_what_only_its_own_seat_saw(line):
    memory = "network=gru network.memory={size:16,sequence_length:4,burn_in:2} network.hidden=[16]"
    result = train(f"env=game_envs:Secret {memory} {line} eval.episodes=40 eval.deterministic=true")
    assert result["eval_return"] == 1 and result["metric"] == "return"


def test_the_defaults_find_a_mixed_equilibrium_and_keep_it_mixed(cli):
    train("env=game_envs:Hands env.opponents=self total_steps=1e5 network.hidden=[32,32] run_dir=r")
    policy = rltrain.load("r")
    view = np.ones(1, np.float32)
    assert policy.distribution(view) == pytest.approx([0.25, 0.5, 0.25], abs=0.07)
    assert {policy.act(view) for _ in range(50)} == {0, 1, 2}
    assert policy.act({"left": view, "right": view}).keys() == {"left", "right"}
    exported = cli("export r")
    assert "mixed strategy" in exported.out and "probabilities" in exported.out


def test_training_against_a_script_exploits_it():
    opponents = "env.opponents=game_envs:rock eval.opponents=game_envs:rock eval.episodes=20"
    result = train(
        f"env=game_envs:Hands {opponents} total_steps=3000 env.num_envs=16 network.hidden=[32] algo.lr=0.02 run_dir=r"
    )
    assert (result["metric"], result["score"]) == ("return", 1)
    assert rows("r")[-1]["eval/vs/rock/win_rate"] == 1 and rows("r")[-1]["episode/vs/rock/return"] > 0.9


def test_a_zero_sum_team_is_told_to_become_a_game(capsys, cli):
    train("env=game_envs:Hands total_steps=6000 log.every=500 eval.episodes=10 network.hidden=[8] algo.epochs=1")
    (warning,) = re.findall("warning.*", capsys.readouterr().out)
    assert "env.opponents=self" in warning
    checked = cli("check env=game_envs:Hands").out
    assert "zero-sum" in checked and "env.opponents=self" in checked and not re.search("qmix|vdn|bc", checked)


def test_the_score_is_against_opponents_from_every_seat():
    """The first seat always wins 1, and the second loses 3."""
    train(
        f"env=game_envs:Fixed env.kwargs.rewards=[{{a:1,b:-3}}] {TINY} total_steps=16 eval.opponents=random run_dir=r"
    )
    row = rows("r")[-1]
    assert [row[f"eval/{tag}"] for tag in ("return/a", "return/b", "return", "vs/random/win_rate")] == [1, -3, -1, 0.5]


def test_the_games_that_only_a_rating_needs_stay_out_of_the_score():
    """From a multiple of 3, the first seat always loses to perfect play."""
    games = "eval.opponents=[game_envs:perfect,past] eval.options=[{stones:3},{stones:6},{stones:6},{stones:6}]"
    result = train(f"{NIM} {TINY} total_steps=16 {games} run_dir=r")
    row = rows("r")[-1]
    assert result["score"] == row["eval/vs/perfect/return"] != row["eval/vs/random/return"]
    assert row["eval/return/a"] == -1


def test_a_cooperative_game_is_scored_with_itself_as_partner():
    result = train(f"env=game_envs:Fixed env.kwargs.rewards=[{{a:2,b:2}}] {TINY} total_steps=16 run_dir=r")
    assert (result["metric"], result["score"], rows("r")[-1]["eval/vs/self/return"]) == ("return", 2, 2)


def test_the_rating_rises_with_strength_and_picks_the_best_checkpoint():
    train(f"{NIM} total_steps=4096 env.num_envs=16 algo.lr=3e-3 eval.every=768 eval.episodes=100 run_dir=r")
    ratings = {row["step"]: row["eval/rating"] for row in rows("r") if "eval/rating" in row}
    assert ratings[4096] > ratings[768] and ratings[4096] > 100
    best = read_checkpoint("r/checkpoints/best.safetensors")
    assert best["score"] == max(ratings.values()) and best["ladder"] == []
    assert len(read_checkpoint(max(Path("r/checkpoints").glob("step*")))["ladder"]) == 4


def test_a_policy_that_stands_still_breaks_even_with_its_past_among_three_seats():
    train(f"env=game_envs:OddOneOut {TINY} eval.episodes=30 eval.every=16 total_steps=48 algo.lr=1e-30 run_dir=r")
    assert [row["eval/vs/past/return"] for row in rows("r") if "eval/vs/past/return" in row] == [0, 0]


def test_self_play_without_evaluations_has_no_score():
    assert train(f"{NIM} {TINY} total_steps=64 eval.episodes=0")["score"] is None


def test_evaluation_changes_no_weights():
    line = f"{NIM} {TINY} total_steps=64 env.opponents=[self,past,game_envs:Moody]"
    often = train(f"{line} eval.every=16 eval.opponents=[past,game_envs:Moody] eval.baselines=game_envs:perfect")
    assert often["weights_sha256"] == train(f"{line} eval.episodes=0")["weights_sha256"]


def test_a_baseline_is_shown_with_its_opponent(capsys):
    train(f"{NIM} {TINY} total_steps=16 eval.baselines=game_envs:perfect run_dir=r")
    shown = re.search(r"perfect vs random (\S+)", capsys.readouterr().out)[1]
    assert float(shown) == pytest.approx(rows("r")[-1]["baseline/perfect/vs/random/return"], abs=0.01)


@pytest.mark.parametrize("game", [f"{NIM} {GRU} env.opponents=[self,random]", "env=game_envs:Hands env.opponents=self"])
def test_compiled_acting_plays_the_same_games(game, only_tracing):
    eager, compiled = (Parts(f"{TINY} {game} compile={choice}") for choice in ("false", "true"))
    first, second = eager.collect(64), compiled.collect(64)
    assert torch.equal(first.action, second.action) and torch.equal(first.reward, second.reward)
    assert [len(each.graphs) for each in compiled.algorithm.context.compiler.functions if ".act" in each.name] == [1]


def test_a_snapshot_stands_still_and_the_pool_is_bounded():
    parts = Parts(f"{NIM} {TINY} env.opponents=[self,past] total_steps=640")
    opponents = parts.collector.opponents
    parts.iterate(3)
    view = {"observation.observation": torch.eye(8)[None, None, 5], "mask": torch.ones(1, 1, 1, 2, dtype=torch.bool)}
    snapshot = opponents.pool[2].algorithm
    before = snapshot.distribution(view, {}).log_prob(torch.zeros(1, 1, 1, dtype=torch.int64))
    parts.iterate(5)
    assert snapshot.distribution(view, {}).log_prob(torch.zeros(1, 1, 1, dtype=torch.int64)) == before
    parts.iterate(12)
    assert sorted(opponents.snapshot_steps) == list(range(160, 320, 16))
    assert len(opponents.save()["snapshots"]) == POOL_SIZE


def test_opponents_and_seats_are_drawn_with_their_weights():
    parts = Parts(f"{NIM} {TINY} env.opponents=[self,past,random] total_steps=640")
    parts.iterate(2)
    opponents = parts.collector.opponents
    opponents.scores[:2] = 0.3, 0.8
    seats, lineups = zip(*(opponents.draw() for _ in range(6000)))
    shares = np.bincount(np.max(lineups, axis=1)) / 6000
    assert shares == pytest.approx([1 / 3, 1 / 3, 0.5 / 0.55 / 3, 0.05 / 0.55 / 3], abs=0.02)
    assert np.mean(seats) == pytest.approx(0.5, abs=0.02)
    assert all(lineup[seat] == 0 for seat, lineup in zip(seats, lineups))


@pytest.mark.parametrize(
    "line",
    [
        f"algo=ppo env=game_envs:Nim {GRU} env.opponents=[self,past,random,game_envs:Moody] env.reseed_every=20",
        f"algo=dqn env=game_envs:Secret {GRU} {REPLAY} algo.n_step=2 env.opponents=[self,past]",
        slow("algo=a2c env=game_envs:Nim env.opponents=[past,game_envs:Moody] env.backend=parallel threads=2"),
        slow("algo=pqn env=game_envs:NimWithInfo"),
        slow("algo=ppo env=classic/hanabi"),
        slow(f"algo=sac env=game_envs:Hands env.opponents=[self,past] {REPLAY}"),
        slow("algo=ppo env=classic/connect_four env.opponents=[self,past] compile=true"),
    ],
)
def test_a_killed_run_resumes_in_mid_game_with_its_pool_and_ladder(line, capsys):
    assert_resumes_exactly(f"{TINY} {line} eval.every=32", capsys)
    assert [row.get("eval/rating") for row in rows("killed")] == [row.get("eval/rating") for row in rows("whole")]


@pytest.mark.parametrize("line", [f"algo=ppo {GRU}", slow(f"algo=dqn {REPLAY}")])
def test_a_second_device_gives_the_cpus_weights(line):
    line = f"{NIM} {TINY} {line} env.opponents=[self,past,random] total_steps=48 eval.every=16"
    assert simulate(weights_after_two_legs, f"{line} run_dir=device") == train(line)["weights_sha256"]


def test_a_strangers_opponent_needs_trust_to_train_and_none_to_play(cli, monkeypatch, tmp_path):
    line = "env=classic/tictactoe env.opponents=game_envs:first_free total_steps=32 stop_at_step=16"
    train(f"{line} {TINY} run_dir=r")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert re.search("game_envs:first_free as its env.opponents.*trust=true", cli("resume r").err, re.DOTALL)
    assert cli("eval r episodes=2").code == 0


def test_a_resume_may_change_the_opponents(cli):
    train(f"{NIM} {TINY} total_steps=64 stop_at_step=32 env.opponents=random run_dir=r")
    resumed = cli("resume r env.opponents=[past,game_envs:perfect]")
    assert resumed.code == 0 and "new episodes begin" in resumed.out and "episode/vs/perfect/return" in rows("r")[-1]


def test_python_objects_can_be_opponents():
    config = {"env": {"opponents": [lambda observation: perfect(observation)]}}
    rltrain.train(*f"{NIM} {TINY} total_steps=32 threads=1 run_dir=r".split(), config=config)
    assert "episode/vs/lambda/return" in rows("r")[-1]


def read_games():
    return list(csv.DictReader(Path("games.csv").read_text().splitlines()))


def test_a_round_robin_plays_every_pair_in_both_seats(cli):
    """Whoever takes one stone at a time loses each of these games to perfect play, from either seat."""
    line = "eval game_envs:perfect game_envs:one_stone env=game_envs:Nim options=[{stones:4},{stones:3},{stones:5}]"
    result = cli(f"{line} out=games.csv video=true")
    assert result.code == 0 and Path("games.mp4").stat().st_size > 500
    games = read_games()
    duel = [game for game in games if (game["policy"], game["opponent"]) == ("perfect", "one_stone")]
    assert [(game["seat"], float(game["return"])) for game in duel] == [("a", 1)] * 3 + [("b", 1)] * 3
    assert len(games) == 6 * 6 and sum(float(game["return"]) for game in games) == 0
    assert re.search(r"perfect +6-0-0", result.out) and re.search(r"one_stone +0-0-6", result.out)
    assert re.search(r"rating +95% CI\n.*\nperfect +\d+ +\[", result.out) and re.search(r"random +0\n", result.out)
    assert cli(f"{line} out=games.csv").out.split("Wrote")[0] == result.out.split("Wrote")[0]
    assert "is not for games" in cli(f"{line} metric=length").err
    assert "can only be self" in cli(f"{line} env.opponents=random").err


def test_the_random_policy_alone_plays_itself_and_is_not_rated(cli):
    result = cli("eval random env=game_envs:Nim episodes=4")
    assert result.code == 0 and "0 [0, 0]" in result.out and "rating" not in result.out


def test_a_round_robin_of_three_seats(cli):
    game = "env=game_envs:Fixed env.kwargs.order=abc env.kwargs.rewards=[{a:5,b:-1,c:-1}]"
    result = cli(f"eval game_envs:rock {game} episodes=6")
    assert re.search(r"rock +1 \[1, 1\]", result.out) and re.search(r"rock +2-0-4", result.out)


def test_runs_that_read_the_board_differently_can_meet(cli):
    for network in ("mlp", "small_cnn"):
        line = f"env=game_envs:Board network={network} network.hidden=[16] total_steps=3000 env.num_envs=16"
        train(f"{line} algo.lr=0.01 algo.epochs=10 algo.entropy_coef=0 algo.proximal_coef=0 run_dir={network}")
    for order in ("mlp small_cnn", "small_cnn mlp"):
        assert cli(f"eval {order} deterministic=true episodes=40 out=games.csv").code == 0
        games = [game for game in read_games() if game["seat"] == "a"]
        assert {game["return"] for game in games if game["policy"] != "random"} == {"1.0"}


def test_check_understands_a_turn_based_game(cli):
    result = cli("check env=game_envs:Nim")
    assert result.code == 0 and "2 players in turn" in result.out and "warning" not in result.out
    assert re.search(r"as a, .* as b\ngame +zero-sum", result.out) and not re.search("qmix|vdn", result.out)
