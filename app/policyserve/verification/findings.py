"""Put a failed check into words: the first difference, its likely cause, and the cure."""

from policyserve.envs.sampler_rules import NAME_THE_TASK, task_is_unknown
from policyserve.verification.comparison import Difference, Verification

_SUBJECTS = {
    "terminated": "the env's `terminated`",
    "truncated": "the env's `truncated`",
    "turn": "the list of agents that act",
    "step": "the outcome of the step",
}
_OF_THE_ENV = (
    "RLlib makes or steps the env in another way, as an EnvRunner of your own may, or another "
    "source's number of workers gives it another worker_index. Give --env a factory that makes "
    "the env which you want scored."
)
_OF_THE_SAMPLER = (
    "The env leaves it to the sampler when agents and episodes end, or which rewards count. Have "
    "it give each agent its last reward with its last observation, and end with `__all__`. If the "
    "job's sources are of both API stacks, evaluate them apart."
)
_OF_THE_POLICY = (
    "The observation reaches the network in another way, or code outside the network changes the "
    "action. Check that the env's observations have the types and the order of keys that its "
    "space declares. `policyserve verify` shows the observation."
)
_CAUSES = {
    **dict.fromkeys(("turn", "length", "return"), _OF_THE_SAMPLER),
    "action": _OF_THE_POLICY,
    "module": "The policy_mapping_fn reads more than IDs. Give --agent AGENT=MODULE.",
}


def explain_failure(result: Verification) -> str:
    if result.task_set_by:
        return task_is_unknown(result.task_set_by)
    found = result.difference
    if first := result.disagreement:
        found = Difference.of(
            "action", first.seed, first.step, first.agent_id, first.ours, first.rllib
        )
    assert found is not None
    agent = "" if found.agent_id is None else f" for the agent {found.agent_id}"
    subject = _SUBJECTS.get(found.what, f"the {found.what}")
    what = f"{subject}{agent} is {found.ours} here, and {found.rllib} in {result.reference}"
    if found.what == "length":
        what = f"the episode {found.ours} here, and {found.rllib} in {result.reference}"
    cause = _CAUSES.get(found.what, _OF_THE_ENV)
    if result.callback_change:
        cure = (
            "Move that into the module or a connector." if found.what == "action" else NAME_THE_TASK
        )
        cause = (
            f"They agree until {result.callback_change}, and only the check runs a checkpoint's "
            f"callbacks. {cure}"
        )
    return f"With seed {found.seed}, at step {found.step}, {what}. {cause}"
