"""What `rltrain eval` prints and writes for a game."""

from collections.abc import Callable
from typing import Any

import numpy as np
from rich.table import Table

from rltrain.analysis.statistics import mean_interval
from rltrain.analysis.tables import interval
from rltrain.cli.outputs import GAME_COLUMNS
from rltrain.envs.vector import Episode
from rltrain.evaluation.round_robin import RoundRobin
from rltrain.games.matches import Duel
from rltrain.system.terminal import counted, say, score, show, table


def show_round_robin(result: RoundRobin, game: str) -> None:
    seats = len(result.spaces.seats)
    deals = len(result.seeds)
    others = "" if seats == 2 else ", who fills the other seats"
    say(f"{game}: {counted(deals * seats, 'game')} for each pair, on the same {counted(deals, 'deal')} in every seat.")
    say(f"\nThe mean return of each row against each column{others}, with its 95% interval:")
    show(_cross_table(result, _mean_return))
    if len(result.names) == 1 or (ratings := result.ratings()) is None:
        return
    say("\nThe games that each row won, drew and lost:")
    show(_cross_table(result, _record))
    say("\nRatings, with random at 0. A lead of 200 is a score of 76%.")
    order = np.argsort(-ratings[:, 0], kind="stable")
    rows = [[result.names[index], f"{ratings[index, 0]:,.0f}", _bounds(*ratings[index, 1:])] for index in order]
    show(table(["policy", "rating", "95% CI"], rows, ("rating", "95% CI")))
    for (first, second), duel in result.duels.items():
        if first < second and deals > 1 and all(_are_alike(games) for games in duel.by_seat) and _varies(result):
            names = f"{result.names[first]} and {result.names[second]}"
            say(f"{names} seem to repeat one game in each seat, which says little about their strength.", "yellow")


def _are_alike(games: list[Episode]) -> bool:
    return len({(game.length, *game.returns) for game in games}) == 1


def _varies(result: RoundRobin) -> bool:
    """Return whether games differ in length at all, without which equal lengths mean nothing."""
    return len({game.length for duel in result.duels.values() for games in duel.by_seat for game in games}) > 1


def _bounds(low: float, high: float) -> str:
    return "" if low == high else f"[{low:,.0f}, {high:,.0f}]"


def _cross_table(result: RoundRobin, describe: Callable[[Duel], str]) -> Table:
    indices = range(len(result.names))
    cells = {pair: describe(duel) for pair, duel in result.duels.items()}
    rows = [[result.names[row], *(cells.get((row, column), "") for column in indices)] for row in indices]
    return table(["", *result.names], rows, tuple(result.names))


def _mean_return(duel: Duel) -> str:
    by_deal = duel.returns.mean(axis=1)
    low, high = mean_interval(by_deal)
    return f"{score(by_deal.mean(), high - low)} {interval(low, high)}"


def _record(duel: Duel) -> str:
    return "-".join(str(int((np.sign(duel.margins) == sign).sum())) for sign in (1, 0, -1))


def game_rows(result: RoundRobin) -> list[dict[str, Any]]:
    """Return a row for each policy and game. A deal is an episode, which is played from every seat."""
    rows = []
    for (first, second), duel in sorted(result.duels.items()):
        for seat, games in enumerate(duel.by_seat):
            for deal, game in enumerate(games):
                players = result.names[first], result.names[second], str(result.spaces.seats[seat])
                figures = deal, result.seeds[deal], game.returns[seat], float(duel.margins[deal, seat]), game.length
                rows.append(dict(zip(GAME_COLUMNS, (*players, *figures))) | game.measures)
    return rows
