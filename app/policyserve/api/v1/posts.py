"""`/v1` for the lane: fields in JSON or msgpack, from a POST or from a stream's message."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from policyserve.api import bodies
from policyserve.api.calls import Answer, AnswerHead, Call, Head, answer_head
from policyserve.api.limits import Limits
from policyserve.policy.batch import Batch, PolicyOutput
from policyserve.wire.budgets import Budget
from policyserve.wire.fields import Document
from policyserve.wire.packing import MSGPACK


def _heads(status: int) -> list[AnswerHead]:
    """For JSON, and for msgpack."""
    return [answer_head(status, ("Content-Type", it)) for it in ("application/json", MSGPACK)]


_OK, _ACCEPTED = _heads(200), _heads(202)


@dataclass(frozen=True, eq=False)
class ActionPost:
    """A `lane.Route`, whose requests are documents."""

    limits: Limits
    budget: Budget
    read_one: Callable[[Document], Batch]
    answers: Callable[[Batch, PolicyOutput, int], list[Document]]
    key: Callable[[Document], Hashable] = id
    read_many: Callable[[Sequence[Document]], Batch | None] = lambda requests: None

    def decode(self, call: Call) -> tuple[Hashable, Document]:
        request = self.document(call.head, call.body)
        return self.key(request), request

    def document(self, head: Head, body: bytes) -> Document:
        if len(body) > self.limits.max_body_bytes:  # a stream's message
            bodies.check_size(len(body), self.limits)
        request = bodies.decode(body, head.sends_msgpack, self.budget)
        if head.split is not None:
            request["split"] = head.split
        return request

    def read(self, requests: Sequence[Document]) -> Batch | None:
        return self.read_one(requests[0]) if len(requests) == 1 else self.read_many(requests)

    def write(
        self,
        calls: Sequence[Call],
        requests: Sequence[Document],
        batch: Batch,
        output: PolicyOutput,
        row: int,
    ) -> list[Answer]:
        return [
            (_OK[packed := call.head.wants_msgpack], bodies.encode(answer, packed))
            for call, answer in zip(calls, self.answers(batch, output, row), strict=True)
        ]

    def fields(self, request: Document) -> Document:
        return request


def accepting(
    budget: Budget, post: Callable[[Document, str], Document]
) -> Callable[[Call], Answer]:
    """A route that does not act. `post` takes the request and its ID, and gives the answer."""

    def route(call: Call) -> Answer:
        request = bodies.decode(call.body, call.head.sends_msgpack, budget)
        packed = call.head.wants_msgpack
        return _ACCEPTED[packed], bodies.encode(post(request, call.request_id.decode()), packed)

    return route


def as_answer(document: Document, packed: bool) -> Answer:
    return _OK[packed], bodies.encode(document, packed)
