"""The job's env. The pods find it in /app, where a user's image would have it."""

import time
from pathlib import Path

import gymnasium

SLOW = "slow"


class PacedCartPole(gymnasium.Wrapper):
    """Slow while the file `slow` is beside it, so a job outlasts any fault and uses little CPU."""

    def __init__(self, config=None):
        super().__init__(gymnasium.make("CartPole-v1"))

    def reset(self, **options):
        if Path(__file__).with_name(SLOW).exists():
            time.sleep(0.15)
        return super().reset(**options)
