"""Play a range of episodes, whatever the kind of env."""

from policyserve import envs
from policyserve.envs import global_rng
from policyserve.rollouts.envs.pool import EnvPool
from policyserve.rollouts.episodes import Play
from policyserve.rollouts.multi_agent import MultiAgentPlayer
from policyserve.rollouts.single_agent import SingleAgentPlayer


def play_episodes(play: Play) -> None:
    """The pool must hold the envs already."""
    if envs.is_multi_agent(play.pool.envs[0]):
        MultiAgentPlayer(play).run()
    else:
        SingleAgentPlayer(play).run()


def make_alike(pool: EnvPool, count: int) -> None:
    """Fill a pool with envs that are the same even if their constructor draws at random."""
    while len(pool.envs) < count:
        global_rng.seed(0)
        pool.grow(len(pool.envs) + 1)
