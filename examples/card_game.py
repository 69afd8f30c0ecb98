"""A card game in RLCard's form, and a rule-based player for it.

    snugrl train ppo examples/card_game.py:Tricks

Each player is dealt some cards of one suit, and they play one each for every trick. The highest card takes the trick,
and its player leads the next. A payoff is the tricks taken, less the mean.
"""

import numpy as np


class Tricks:
    def __init__(self, players=2, cards=13, hand=4):
        self.num_players, self.num_actions, self.hand = players, cards, hand
        self.state_shape = [[3, cards]] * players

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        deck = self.rng.permutation(self.num_actions).tolist()
        self.hands = [sorted(deck[player :: self.num_players][: self.hand]) for player in range(self.num_players)]
        self.trick, self.gone, self.taken, self.player = {}, [], np.zeros(self.num_players), 0
        return self.get_state(self.player), self.player

    def step(self, card):
        self.hands[self.player].remove(card)
        self.trick[card] = self.player
        self.player = (self.player + 1) % self.num_players
        if len(self.trick) == self.num_players:
            self.player = self.trick[max(self.trick)]
            self.taken[self.player] += 1
            self.gone, self.trick = [*self.gone, *self.trick], {}
        return self.get_state(self.player), self.player

    def get_state(self, player):
        """Only what this player may know: its hand, the trick, and the cards of earlier tricks."""
        obs = np.zeros(self.state_shape[player])
        for row, cards in enumerate([self.hands[player], list(self.trick), self.gone]):
            obs[row, cards] = 1
        return {"obs": obs, "legal_actions": dict.fromkeys(self.hands[player])}

    def is_over(self):
        return not any(self.hands)

    def get_payoffs(self):
        return self.taken - self.taken.mean()


def thrifty(obs, mask):
    """Plays its lowest card that beats the trick so far, or else its lowest."""
    cards = np.flatnonzero(mask)
    better = cards[cards > np.flatnonzero(obs[1]).max(initial=-1)]
    return (better if len(better) else cards)[0]
