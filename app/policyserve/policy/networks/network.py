"""What the policy function needs of a network, whichever runtime runs it."""

from typing import Protocol

from policyserve.nests import Array, Nest

# Keys of a network's inputs and outputs. Where RLlib has a name for the column, it is that one.
STATE_IN = "state_in"
STATE_OUT = "state_out"
LOGITS = "action_dist_inputs"
ACTIONS = "actions"
LOG_PROB = "action_logp"
Q_VALUES = "q_values"
VALUE = "value"
FIRST_STEP = "is_first"
GREEDY_SEEDS = "greedy_seeds"


class Network(Protocol):
    runtime: str
    device: str
    initial_state: dict[str, Nest]
    """One episode's recurrent state; empty if there is none."""

    @property
    def extras(self) -> frozenset[str]:
        """Which of LOG_PROB, Q_VALUES and VALUE it can give."""

    def on_cpu(self) -> "Network":
        """The same network on the CPU, to compare a GPU with."""

    def run(
        self, inputs: dict[str, Nest], seeds: Array | None, want_value: bool
    ) -> dict[str, Nest]:
        """LOGITS, or ACTIONS if it chooses them itself, and STATE_OUT if it is recurrent.

        No array has a time axis. `seeds` is None when acting greedily.
        """
