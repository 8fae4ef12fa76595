"""Trains on games with their default settings, and has judges from outside rltrain score the final policies.

    python scripts/benchmarks/games.py [GAME ...] [--seeds 10 11 12] [--out runs/games] [KEY=VALUE ...]

It needs the games extra. Running it again continues where it stopped.
"""

import argparse
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pyspiel
from open_spiel.python import policy as spiel_policy
from open_spiel.python.algorithms import exploitability, minimax

import rltrain
from rltrain.runs.folder import RunFolder

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
GAMES_PER_SEAT = 500


def exploitability_of(name):
    def judge(policy):
        from spiel import Game

        env = Game(name)
        table = spiel_policy.TabularPolicy(env.game)
        for row, state in zip(table.action_probability_array, table.states):
            row[:] = policy.distribution(env.view_of(state, state.current_player()))
        table.action_probability_array /= table.action_probability_array.sum(axis=1, keepdims=True)
        return f"exploitability {exploitability.exploitability(env.game, table):.3f}"

    return judge


def outcomes(policy, env, game, best_moves):
    """Return the shares of wins, draws and losses in both seats, against a random choice among `best_moves`.

    OpenSpiel's own version of the game follows the moves, and the opponent sees only that.
    """
    generator = np.random.default_rng(0)
    results = []
    for seat in (0, 1) * GAMES_PER_SEAT:
        env.reset()
        state = game.new_initial_state()
        while not state.is_terminal():
            is_ours = state.current_player() == seat
            move = int(policy.act(env.last()[0]) if is_ours else generator.choice(best_moves(state)))
            env.step(move)
            state.apply_action(move)
        results.append(state.returns()[seat])
    return [np.mean(np.sign(results) == sign) for sign in (1, 0, -1)]


def searcher(game, depth):
    """Return a function that lists the moves that OpenSpiel's alpha-beta search, this many plies deep, rates best."""
    positions = {}

    @cache
    def best_moves(text):
        state = positions.pop(text)
        options = {"value_function": lambda _: 0, "maximum_depth": depth - 1}
        options["maximizing_player_id"] = state.current_player()
        values = {
            move: minimax.alpha_beta_search(game, state.child(move), **options)[0] for move in state.legal_actions()
        }
        return [move for move, value in values.items() if value == max(values.values())]

    def look_up(state):
        positions[str(state)] = state
        return best_moves(str(state))

    return look_up


def judge_tic_tac_toe(policy):
    import pettingzoo

    # PettingZoo numbers the cells by column and OpenSpiel by row, which only mirrors the board.
    game = pyspiel.load_game("tic_tac_toe")
    _, _, losses = outcomes(policy, pettingzoo.make("aec", "classic/tictactoe-v3"), game, searcher(game, 9))
    return f"loses {losses:.1%} to an exact solver"


def judge_connect_four(policy):
    import pettingzoo

    game = pyspiel.load_game("connect_four")
    env = pettingzoo.make("aec", "classic/connect_four-v3")
    verdicts = [f"wins {outcomes(policy, env, game, lambda state: state.legal_actions())[0]:.1%} against random"]
    for plies in (2, 4):
        wins, draws, _ = outcomes(policy, env, game, searcher(game, plies))
        verdicts.append(f"scores {wins + draws / 2:.1%} against a search of {plies} plies")
    return ", ".join(verdicts)


GAMES = {
    "tic_tac_toe": ("env=classic/tictactoe", judge_tic_tac_toe),
    "kuhn_poker": ("env=spiel:Game env.kwargs.name=kuhn_poker", exploitability_of("kuhn_poker")),
    "leduc_poker": ("env=spiel:Game env.kwargs.name=leduc_poker", exploitability_of("leduc_poker")),
    "connect_four": ("env=classic/connect_four", judge_connect_four),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="GAME")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--out", type=Path, default=Path("runs/games"))
    options = parser.parse_intermixed_args()
    keys = [word for word in options.words if "=" in word]
    sys.path.insert(0, str(EXAMPLES))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    for seed in options.seeds:
        for name in [word for word in options.words if word not in keys] or GAMES:
            env, judge = GAMES[name]
            folder = RunFolder(options.out / "_".join([name, *keys, str(seed)]).replace("=", "-"))
            if folder.status() != "finished":
                arguments = [*env.split(), *keys, f"seed={seed}", f"run_dir='{folder.path}'"]
                subprocess.run([sys.executable, "-m", "rltrain", *arguments], check=True, stdout=subprocess.DEVNULL)
            summary = folder.read_summary()
            training = f"{summary['steps']:,} steps in {summary['seconds']:.0f} s"
            print(name, *keys, f"seed {seed}, {training}: {judge(rltrain.load(folder.path))}", flush=True)


if __name__ == "__main__":
    main()
