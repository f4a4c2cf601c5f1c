"""A shop that orders fresh stock each day, and the rule of thumb by which it does so today."""

import gymnasium
import numpy as np

DAYS, SHELF = 28, 40
BUSY = np.array([0.5, 0.5, 0.5, 0.75, 1.0, 2.25, 1.5])  # Monday to Sunday


class Inventory(gymnasium.Env):
    """It sees its stock and the weekday, and orders 0, 2, ... 20 units. A reward is a profit."""

    observation_space = gymnasium.spaces.Box(0, 1, (8,), np.float32)
    action_space = gymnasium.spaces.Discrete(11)

    def __init__(self, config):
        self.demand, self.holding = config["demand"], config["holding"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock = 0, 0
        return self._observe(), {}

    def step(self, action):
        ordered = min(2 * int(action), SHELF - self.stock)
        wanted = self.np_random.poisson(self.demand * BUSY[self.day % 7])
        sold = min(wanted, self.stock + ordered)
        self.day, self.stock = self.day + 1, self.stock + ordered - sold
        cost = ordered + self.holding * self.stock
        info = {"cost": cost, "sold_out": wanted > sold}
        return self._observe(), 2.0 * sold - cost, False, self.day == DAYS, info

    def _observe(self):
        return np.float32([self.stock / SHELF, *np.eye(7)[self.day % 7]])


def top_up(observation):
    """Order what it takes to have 10 units on the shelf."""
    stock = round(observation[0] * SHELF)
    return max(10 - stock, 0) // 2
