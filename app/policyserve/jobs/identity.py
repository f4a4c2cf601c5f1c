"""How a job's folder knows its env again, with no secret in what it stores."""

import hashlib
import uuid
from collections.abc import Mapping
from typing import Any

from policyserve.envs import EnvMaker, redaction
from policyserve.policy.code_files import code_files, hash_file
from policyserve.policy.fingerprint import fingerprint
from policyserve.policy.versions import Versions


def hash_config(config: Mapping[str, Any]) -> Versions:
    """A config that cannot be read is like no other, so its job is never taken for another."""
    digest = fingerprint(config, unreadable=uuid.uuid4().hex)
    if redaction.secrets_in(config):
        # The rest of the config is shown, so a quick hash would let anyone try passwords on it.
        slow = hashlib.scrypt(digest.encode(), salt=b"policyserve", n=2**14, r=8, p=1, dklen=8)
        digest = slow.hex()
    return Versions.of(config, digest)


def env_code(maker: EnvMaker, scenarios: Mapping[str, Any]) -> str:
    """`named/all`: hashes of the file that the env's name gives, and of all its files.

    It is empty for an env with no code of the user's.
    """
    files = env_modules(maker, scenarios)
    return hash_file(_named_module(maker)) + f"/{fingerprint(files)}" * bool(files)


def env_modules(maker: EnvMaker, scenarios: Mapping[str, Any]) -> dict[str, str]:
    """As `code_files` gives them."""
    entry = getattr(maker.factory, "args", [None])[-1]  # a class, a function or Gymnasium's spec
    points = [getattr(entry, "entry_point", entry)]
    points += [wrapper.entry_point for wrapper in getattr(entry, "additional_wrappers", ())]
    own = [it.partition(":")[0] if isinstance(it, str) else _module_of(it) for it in points]
    return code_files([_named_module(maker), *own], [maker.factory, maker.spec.config, scenarios])


def _named_module(maker: EnvMaker) -> str:
    return str(maker.spec.name).rpartition(":")[0]


def _module_of(target: Any) -> str:
    return str(getattr(target, "__module__", ""))
