"""How a finished run is scored. Each measure takes the run's folder and its env's name."""

from pathlib import Path

import snugrl

GAMES = 1000
RETURN, WINS, EXPLOITABILITY = "return", "% of wins", "exploitability"
WINS_IN_EACH_SEAT, PAYOFF = "% of wins in its worse seat", "payoff, at the low end of its 95% interval"


def exploitability(run: Path, env: str) -> float:
    """OpenSpiel's own, of a table filled from `policy.probabilities`."""
    import pyspiel
    from open_spiel.python.algorithms.exploitability import exploitability
    from open_spiel.python.policy import TabularPolicy

    game = pyspiel.load_game(env.removeprefix("openspiel/"))
    table, policy = TabularPolicy(game), snugrl.load(run)
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        row[:] = policy.probabilities(state.information_state_tensor(), state.legal_actions_mask())
    return exploitability(game, table)


def wins_in_worse_seat(run: Path, _: str) -> float:
    return 100 * min(seat["win_rate"] for seat in snugrl.evaluate(run, episodes=GAMES)["seats"])


MEASURES = {
    RETURN: lambda run, _: snugrl.Run(run).summary["eval_return"],
    WINS: lambda run, _: 100 * snugrl.Run(run).summary["win_rate"],
    EXPLOITABILITY: exploitability,
    WINS_IN_EACH_SEAT: wins_in_worse_seat,
    PAYOFF: lambda run, _: snugrl.evaluate(run, episodes=GAMES)["return_interval"][0],
}


def reaches(score: float, mark: float, measure: str) -> bool:
    return {EXPLOITABILITY: score <= mark, PAYOFF: score > mark}.get(measure, score >= mark)
