import codecs
import json
import pickle
import socket
import struct
import subprocess
import sys
import urllib.request

import msgpack
import msgpack_numpy
import numpy as np
import pytest

from api.toy_policies import linear
from policyserve import ActionError, Policy, UnavailableError
from policyserve.api.limits import Limits
from policyserve.api.v1 import actions, schemas

ACT, BATCH = "/v1/policies/plain/act", "/v1/policies/plain/act_batch"
GOOD = '{"observation": [1, 2, 3, 4], "include": ["value"]}'
PACKED = {"content-type": "application/msgpack"}
ROWS = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)


def refusal(response, status=422, code="invalid_input"):
    problem = response.json()
    assert response.headers["content-type"] == "application/problem+json"
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    return problem["detail"]


def test_an_episode_matches_the_local_policy(http):
    local, state = Policy(linear(1, recurrent=True)), None
    for seed, row in enumerate(ROWS):
        options = {"state": state, "explore": True, "seed": seed, "include": ["probabilities"]}
        step = local.act(row, **options)
        body = {"observation": row.tolist(), **options}
        assert http.post("/v1/policies/memory/act", json=body).json() == {
            "action": step.action,
            "state": step.state,
            "version": local.version,
            "probabilities": step.probabilities.tolist(),
        }
        state = step.state


def test_a_batch_matches_the_local_policy(http):
    steps = Policy(linear()).act_batch(ROWS, include=["value"])
    assert http.post(BATCH, json={"observations": ROWS.tolist(), "include": ["value"]}).json() == {
        "actions": steps.actions.tolist(),
        "states": [None] * 20,
        "version": steps.version,
        "value": steps.value.tolist(),
    }


def test_the_documented_fields_are_the_accepted_ones():
    assert set(schemas.ActRequest.model_fields) == actions._ACT
    assert set(schemas.ActBatchRequest.model_fields) == actions._ACT_BATCH


@pytest.mark.parametrize(
    "body",
    [
        codecs.BOM_UTF8 + GOOD.encode(),
        GOOD.encode("utf-16"),
        GOOD.encode("utf-16-le"),
        GOOD.encode("utf-16-be"),
        f"\r\n {GOOD}\r\n".encode(),
        GOOD.replace("}", ', "agent_id": "a:b[[{"}').encode(),
        GOOD.replace("}", ', "agent_id": "\\u003a\\"' + "[" * 99 + '"}').encode(),
        GOOD.replace("}", ', "seed": 7.0, "explore": true}').encode(),
        GOOD.replace("}", ', "state": null, "seed": null, "prev_reward": null}').encode(),
    ],
)
def test_json_as_people_and_tools_write_it(http, body):
    assert http.post(ACT, content=body).json()["value"] == 10


def test_a_form_content_type_and_a_trailing_slash(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"{url}{ACT}/", GOOD.encode()
    ) as response:
        assert json.load(response)["value"] == 10


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("", "received an empty body"),
        ('{"observation": [1, 2, 3, 4],}', "line 1, column 30"),
        (f"```json\n{GOOD}\n```", "received '```json"),
        ("{'observation': [1, 2, 3, 4]}", "double quotes"),
        ("{observation: [1, 2, 3, 4]}", "double quotes"),
        (b'{"agent_id": "\xe9"}', "not UTF-8"),
        (msgpack.packb({"observation": [1, 2, 3, 4]}), "application/msgpack"),
        ("[1, 2, 3, 4]", "expected an object of fields, received a list of length 4"),
        (json.dumps(GOOD), "encoded twice"),
        ("{}", "observation: expected"),
        ('{"obs": [1, 2, 3, 4]}', "Did you mean 'observation'?"),
        ('{"observation": [1, 2, 3, 4], "explor": true}', "Did you mean 'explore'?"),
        ('{"observation": [1, 2, 3, 4], "deterministic": false}', "unless 'explore'"),
        ('{"observations": [[1, 2, 3, 4]]}', "act_batch"),
        ('{"observation": [1, 2, 3]}', "shape (4,), received shape (3,)"),
        ('{"observation": [[1, 2, 3, 4], {}]}', "reset()"),
        ('{"observation": [1, NaN, 3, 4]}', "observation[1]: expected a finite number"),
        ('{"observation": [1, 2, -Infinity, 4]}', "observation[2]"),
        ('{"observation": [1, 2, 3, 1e999]}', "observation[3]"),
        ('{"observation": [1e39, 2, 3, 4]}', "observation[0]"),
        ('{"observation": [1, 2, 3, ' + "9" * 5000 + "]}", "digits"),
        ('{"observation": [1, 2, 3, 4], "seed": 18446744073709551616}', "seed: expected"),
        ('{"observation": [1, 2, 3, 4], "seed": 1e17}', "seed: expected"),
        ('{"observation": [1, 2, 3, 4], "\\ud800": 1}', "ud800"),
        ('{"observation": [1, 2, 3, 4], "observation": [4, 3, 2, 1]}', "'observation' 2 times"),
        ('{"observation": {"a": 1, "a": 2}}', "'a' 2 times"),
        ('{"seed": 1, "seed": 2, "agent_id": "\\u003a"}', "'seed' 2 times"),
    ],
)
def test_bad_json_is_told_its_cause(http, body, told):
    assert told in refusal(http.post(ACT, content=body))


def test_state_is_required_and_must_be_this_versions(http):
    path, body = "/v1/policies/memory/act", {"observation": [0] * 4}
    assert refusal(http.post(path, json=body)).startswith("state: expected")
    foreign = Policy(linear(2, recurrent=True)).act([0] * 4, state=None).state
    refusal(http.post(path, json={**body, "state": foreign}), 409, "state_version_mismatch")


def test_msgpack_numpy_needs_nothing_of_ours(http):
    body = msgpack_numpy.packb({"observations": ROWS, "prev_rewards": [np.float32(1)] * 20})
    response = http.post(BATCH, content=body, headers=PACKED)
    assert response.headers["content-type"] == "application/msgpack"
    expected = Policy(linear()).act_batch(ROWS).actions
    np.testing.assert_array_equal(msgpack_numpy.unpackb(response.content)["actions"], expected)


def test_accept_chooses_the_answers_format(http):
    body = msgpack.packb(json.loads(GOOD))
    as_json = http.post(ACT, content=body, headers={**PACKED, "accept": "application/json"})
    packed = http.post(ACT, content=GOOD, headers={"accept": "application/msgpack"})
    assert as_json.json() == msgpack.unpackb(packed.content)


def array(**changes):
    fields = {"nd": True, "type": "<f4", "shape": [4], "data": struct.pack("<4f", 1, 2, 3, 4)}
    return msgpack.packb({"observation": fields | changes, "include": ["value"]})


def test_an_array_with_text_keys_in_either_byte_order(http):
    for body in (array(), array(type=">f8", data=struct.pack(">4d", 1, 2, 3, 4))):
        assert msgpack.unpackb(http.post(ACT, content=body, headers=PACKED).content)["value"] == 10


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (b"", "one msgpack map"),
        (array()[:-3], "one msgpack map"),
        (array() + b"\0", "more bytes"),
        (GOOD.encode(), "one msgpack map"),
        (array(shape=[5]), "expected 20 bytes"),
        (array(shape=[2**30] * 3), "received 16"),
        (array(shape=[0, *[2**30] * 5], data=b""), "array.shape"),
        (array(shape=[2**30, 0], data=b""), "array.shape"),
        (array(shape=[-1]), "array.shape"),
        (array(shape=4), "array.shape"),
        (array(type="<U1"), "array.type"),
        (array(type=[["a", "<f4"]]), "array.type"),
        (array(type="|O", kind=b"O", data=pickle.dumps([1, 2, 3, 4])), "array.type"),
        (msgpack_numpy.packb({"observation": np.array([1, 2, 3, 4], object)}), "array.type"),
        (array(data=struct.pack("<4f", 1, np.nan, 3, 4)), "observation[1]"),
        (msgpack.packb({"observation": msgpack.ExtType(1, b"x")}), "extension type 1"),
        (msgpack.packb({"observation": bytes(4)}), "observation: expected"),
        (b"\x82\xa4seed\x01\xa4seed\x02", "'seed' 2 times"),
        (b"\x81\x90\x01", "one msgpack map"),
        (b"\xdd\x00\x00\x10\x00" * 30 + bytes(4096), "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_msgpack_is_told_its_cause(http, body, told):
    assert told in refusal(http.post(ACT, content=body, headers=PACKED))


@pytest.mark.parametrize("depth", [32, 5000])
def test_deep_nesting_is_too_large(http, depth):
    text = '{"observation":' + "[" * depth + "]" * depth + "}"
    assert "nesting" in refusal(http.post(ACT, content=text), 413, "too_large")
    packed = b"\x81\xabobservation" + b"\x91" * depth + b"\x01"
    assert "nesting" in refusal(http.post(ACT, content=packed, headers=PACKED), 413, "too_large")


def test_msgpack_of_countless_empty_lists_is_too_large(http):
    body = msgpack.packb({"observation": [[]] * (2**21 + 1)})
    assert "lists and maps" in refusal(
        http.post(ACT, content=body, headers=PACKED), 413, "too_large"
    )


def test_the_longest_batch_passes_and_no_longer_one(http):
    longest = Limits().max_observations
    assert http.post(BATCH, json={"observations": [[0] * 4] * longest}).status_code == 200
    refusal(http.post(BATCH, json={"observations": [[0] * 4] * (longest + 1)}), 413, "too_large")
    body = msgpack_numpy.packb({"observations": np.zeros((longest + 1, 4))})
    refusal(http.post(BATCH, content=body, headers=PACKED), 413, "too_large")


def test_a_large_body_is_refused_before_it_is_sent(http):
    with socket.create_connection((http.base_url.host, http.base_url.port), 5) as connection:
        connection.sendall(f"POST {ACT} HTTP/1.1\r\nhost: a\r\n".encode())
        connection.sendall(b"content-length: 9000000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_large_body_of_unstated_length_is_refused(http):
    refusal(http.post(ACT, content=(b" " * 2**20 for _ in range(9))), 413, "too_large")


def test_a_compressed_body_is_refused(http):
    response = http.post(ACT, content=GOOD, headers={"content-encoding": "gzip"})
    refusal(response, 415, "unsupported_media_type")


def test_other_methods_and_paths(http):
    response = http.get(ACT)
    refusal(response, 405, "method_not_allowed")
    assert response.headers["allow"] == "POST"
    assert "act_batch" in refusal(http.post("/v1/policies/plain/predict"), 404, "not_found")


def test_each_outcome_is_observed(http, site):
    site.observed.clear()
    site.faults[:] = [ActionError("Not finite."), UnavailableError("Full.")]
    full = http.post(ACT, content=GOOD)
    refusal(full, 503, "unavailable")
    assert full.headers["retry-after"] == "1"
    refusal(http.post(ACT, content=GOOD), 422, "action_failed")
    http.post(BATCH, content=GOOD)
    http.post(ACT, content=GOOD)
    outcomes = [outcome for _, outcome in site.observed]
    assert outcomes == ["unavailable", "action_failed", "invalid_input", "ok"]


def test_nothing_is_unpickled_after_rllib_has_patched_msgpack():
    code = (
        "import msgpack_numpy, numpy; msgpack_numpy.patch()\n"
        "from policyserve.wire.packing import unpack\n"
        "unpack(msgpack_numpy.packb(numpy.array([1], object)))"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError: array.type" in run.stderr


def test_a_stateless_policy_refuses_a_stateful_ones_episode(http):
    """As after an update from one to the other."""
    body = {"observation": [0, 0, 0, 0], "state": None}
    token = http.post("/v1/policies/memory/act", json=body).json()["state"]
    batch = {"observations": [[0, 0, 0, 0]] * 2, "states": [None, token]}
    assert http.post("/v1/policies/plain/act", json=body | {"state": token}).status_code == 409
    assert http.post("/v1/policies/plain/act_batch", json=batch).status_code == 409
    assert http.post("/v1/policies/plain/act", json=body | {"state": "other"}).status_code == 200
