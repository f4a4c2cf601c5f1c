"""Play a range of episodes, whatever the kind of env."""

import os

from policyserve import envs
from policyserve.envs import global_rng
from policyserve.policy.function import PolicyFunction
from policyserve.rollouts.envs.pool import EnvFault, EnvPool
from policyserve.rollouts.episodes import Play
from policyserve.rollouts.multi_agent import MultiAgentPlayer
from policyserve.rollouts.ready_first import ReadyFirstPlayer
from policyserve.rollouts.single_agent import SingleAgentPlayer


def play_episodes(play: Play) -> None:
    """The pool must hold the envs already."""
    try:
        if envs.is_multi_agent(play.pool.envs[0]):
            MultiAgentPlayer(play).run()
        elif play.pool.simulated and play.width > 1 and _can_decide_again(play):
            ReadyFirstPlayer(play).run()
        else:
            SingleAgentPlayer(play).run()
    except EnvFault as fault:
        play.pool.add_output(fault)
        raise


def _can_decide_again(play: Play) -> bool:
    """A rule may count its calls. Windows cannot wait for the first of several pipes."""
    actor = play.lineup.actors[play.lineup.sole_module()]
    return isinstance(actor, PolicyFunction) and os.name == "posix"


def make_alike(pool: EnvPool, count: int) -> None:
    """Fill a pool with envs that are the same even if their constructor draws at random."""
    while len(pool.envs) < count:
        global_rng.seed(0)
        pool.grow(len(pool.envs) + 1)
