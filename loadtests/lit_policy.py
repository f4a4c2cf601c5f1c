"""The bare RLModule for LitServe, whose worker process must be able to import it."""

from typing import Any

from litserve import LitAPI
from peers import BareModule


class BatchedPolicy(LitAPI):
    def __init__(self, folder: str, **batching: Any) -> None:
        super().__init__(**batching)
        self._folder = folder

    def setup(self, device: str) -> None:
        self._module = BareModule(self._folder, device)

    def decode_request(self, request: dict[str, Any]) -> Any:
        return request["observation"]

    def predict(self, observations: list[Any]) -> list[Any]:
        return self._module.act_batch(observations)

    def encode_response(self, action: Any) -> dict[str, Any]:
        return {"action": action}
