"""Ray Serve applications. A config names these builders as `policyserve.serving:NAME`.

Each imports its own application only when called, and importing this package imports no Ray:
the launcher must set Ray's flags first.
"""

from typing import Any


def gateway(args: dict[str, Any]) -> Any:
    """Listing, health, readiness, docs, metrics, aliases and `/v2`, at route prefix `/`."""
    from policyserve.serving import arguments
    from policyserve.serving.apps import gateway_app

    arguments.parse(arguments.GatewayArgs, args, "args")
    return gateway_app.build()


def policy(args: dict[str, Any]) -> Any:
    """One policy, at route prefix `/v1/policies/ID`. The application's name is the ID."""
    from policyserve.serving import arguments
    from policyserve.serving.apps import policy_app

    return policy_app.build(arguments.parse(arguments.PolicyArgs, args, "args"))


def jobs(args: dict[str, Any]) -> Any:
    """Evaluation and recording jobs, at route prefix `/v1/jobs`."""
    from policyserve.serving import arguments
    from policyserve.serving.apps import jobs_app

    return jobs_app.build(arguments.parse(arguments.JobsArgs, args, "args"))
