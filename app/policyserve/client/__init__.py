"""Call a server from Python. Needs neither Ray nor torch."""

from policyserve.client.clients import AsyncClient, Client, policy_at
from policyserve.client.remote import AsyncRemotePolicy, RemotePolicy

__all__ = ["AsyncClient", "AsyncRemotePolicy", "Client", "RemotePolicy", "policy_at"]
