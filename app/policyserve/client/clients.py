"""A server, as Python calls it."""

from typing import Any, ClassVar, Self

from policyserve.client.assignments import alias_table, policy_path
from policyserve.client.remote import AsyncRemotePolicy, RemotePolicy
from policyserve.client.remote_jobs import AsyncJobs, Jobs
from policyserve.client.session import Session
from policyserve.client.sockets import AsyncioSocket, BlockingSocket, Socket, blocking
from policyserve.errors import InputError, ServerError
from policyserve.wire.fields import Document


class _Client:
    _sockets: ClassVar[type[Socket]]

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float = 30.0,
        retries: int = 10,
    ) -> None:
        """
        Args:
            api_key: The default is the variable POLICYSERVE_API_KEY.
            timeout: Seconds to wait for one answer. No try starts after twice this.
            retries: Further tries when the server is full, restarting or out of reach.
        """
        self._session = Session(self._sockets, url, api_key, timeout, retries)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._session.url}>"

    async def _describe(self, name: str) -> Document:
        """An alias is described by its heaviest policy."""
        answer = await self._session.get(policy_path(name))
        if answer.location:
            weights, _ = alias_table(answer.document)
            answer = await self._session.get(policy_path(max(weights, key=weights.__getitem__)))
        return self._ours(answer.document, "observation_space")

    def _ours(self, document: Any, field: str) -> Document:
        if not isinstance(document, dict) or field not in document:
            raise ServerError(f"{self._session.url} answers, but not as policyserve does.")
        return document


class AsyncClient(_Client):
    """`Client` for asyncio. Concurrent calls each take a connection."""

    _sockets = AsyncioSocket

    @property
    def jobs(self) -> AsyncJobs:
        return AsyncJobs(self._session)

    async def policy(
        self,
        policy_id: str = "default",
        *,
        stream: bool = False,
        deadline: float | None = None,
        fallback: Any = None,
    ) -> AsyncRemotePolicy:
        description = await self._describe(policy_id)
        return AsyncRemotePolicy(self._session, policy_id, description, stream, deadline, fallback)

    async def policies(self) -> list[Document]:
        """The description of every policy."""
        listing = self._ours((await self._session.get("/v1/policies")).document, "policies")
        return list(listing["policies"])

    async def close(self) -> None:
        """Close the idle connections. A later call opens new ones."""
        self._session.close()
        await self._sockets.sleep(0)  # asyncio closes them at the loop's next turn

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class Client(_Client):
    """A policyserve server. Threads may share one, and it pickles, with its key."""

    _sockets = BlockingSocket

    @property
    def jobs(self) -> Jobs:
        return Jobs(self._session)

    def policy(
        self,
        policy_id: str = "default",
        *,
        stream: bool = False,
        deadline: float | None = None,
        fallback: Any = None,
    ) -> RemotePolicy:
        """A policy or an alias.

        Args:
            stream: Send `act` over a WebSocket, which costs a busy server a little less.
            deadline: Seconds that one call may take, retries included.
            fallback: The action to take when the deadline is missed, or a function from the
                observation to it. The step's `version` is then "fallback". For `act_agents` it is
                one action for all, a dict by agent, or a function from the observations to that.
        """
        description = self._described(policy_id)
        return RemotePolicy(self._session, policy_id, description, stream, deadline, fallback)

    _described = blocking(_Client._describe)
    policies = blocking(AsyncClient.policies)
    close = blocking(AsyncClient.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def policy_at(url: str) -> RemotePolicy:
    """The policy at `http://HOST/v1/policies/ID`. An alias gives its heaviest policy, for good."""
    server, found, rest = url.partition("/v1/policies/")
    if not found:
        raise InputError(
            f"source: expected a policy's URL, such as {url.rstrip('/')}/v1/policies/default, "
            f"received {url!r}."
        )
    client = Client(server)
    description = client._described(rest.partition("/")[0])
    return RemotePolicy(client._session, description["id"], description, stream=False)
