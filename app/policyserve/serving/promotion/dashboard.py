"""Move an alias on a running Ray cluster, through its dashboard.

While an upgrade is pending, KubeRay gives a changed config only to the new cluster. The rest of
that config may need the new image, so the cluster that has the traffic gets its own back, with one
alias changed.
"""

import os
from typing import Any

from policyserve.client import Client
from policyserve.client.sockets import blocking
from policyserve.errors import InputError, ServerError, UnauthorizedError
from policyserve.serving.launcher.config import GATEWAY, Config, builder_of, policy_applications
from policyserve.serving.promotion.alias_file import Weights, aliases_in, shares

TOKEN_VARIABLE = "RAY_AUTH_TOKEN"
_PATH = "/api/serve/applications/"


class Dashboard(Client):
    def __init__(self, url: str) -> None:
        super().__init__(url, api_key=os.environ.get(TOKEN_VARIABLE, ""), retries=3)

    def config_with(self, alias: str, weights: Weights) -> Config:
        """What the cluster runs now, but for this alias."""
        details = self._call("GET")
        if not isinstance(details, dict) or "applications" not in details:
            raise ServerError(f"{self._session.url} answers, but not as Ray's dashboard does.")
        deployed = (it.get("deployed_app_config") for it in details["applications"].values())
        config = {
            key: details[key] for key in ("http_options", "target_capacity") if key in details
        }
        config["applications"] = list(filter(None, deployed))
        if GATEWAY not in map(builder_of, config["applications"]):
            raise ServerError(f"The cluster at {self._session.url} runs no policyserve gateway.")
        known = [app["name"] for app in policy_applications(config)]
        if missing := sorted(shares(weights).keys() - known):
            raise InputError(
                f"--dashboard: that cluster has no policy {missing[0]!r}, only {known}. Choose one "
                "of those, or leave out --dashboard and let the upgrade finish."
            )
        aliases_in(config)[alias] = shares(weights)
        return config

    def deploy(self, config: Config) -> None:
        self._call("PUT", config)

    async def _request(self, method: str, body: Config | None = None) -> Any:
        try:
            return await self._session.call(method, _PATH, body)
        except UnauthorizedError:
            raise UnauthorizedError(
                f"{self._session.url} refused the request. Give --dashboard the address of Ray's "
                f"dashboard, and set {TOKEN_VARIABLE} to the cluster's token."
            ) from None

    _call = blocking(_request)
