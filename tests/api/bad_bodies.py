"""Bodies of a given size that a policy must refuse, each in a way that could cost it dearly."""

import json
import struct

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence, Tuple

from api.toy_policies import echo, linear
from policyserve.wire.packing import pack


def policies():
    return {
        "vector": linear(recurrent=True),
        "image": echo(Box(0, 255, (84, 84, 4), np.uint8)),
        "nested": echo(Dict(a=Tuple([Discrete(3), Box(0, 1, (20,))]), b=Box(0, 1, (8, 8)))),
        "ragged": echo(Sequence(Box(0, 1, (2,)))),
    }


def json_values(size):
    def listed(item, last=b"0"):
        return b"[" + (item + b",") * (size // (len(item) + 1)) + last + b"]"

    yield "a string among numbers", b'[%b"%b"]' % (b"0," * 15000, b"x" * (size - 30000))
    yield "numbers", listed(b"0")
    yield "numbers, then text", listed(b"0.5", b'"x"')
    yield "numbers, then NaN", listed(b"0.5", b"NaN")
    yield "rows, then a short one", listed(b"[0,1]", b"[0]")
    yield "empty lists", listed(b"[]")
    yield "empty objects", listed(b"{}")
    yield "strings", listed(b'"ab"')
    yield "long strings, cut short", listed(b'"%b"' % (b"a" * 300), b'"')
    yield "huge integers", listed(b"9" * 399)
    yield "one huge integer", b"9" * size
    yield "nesting", b"[" * (size // 2) + b"]" * (size // 2)
    yield "keys", b"{%b}" % b",".join(b'"%d":0' % i for i in range(size // 12))
    yield "one key", b"{%b}" % b",".join([b'"a":0'] * (size // 6))
    yield "a wide string", '"\U0001f600{}"'.format("a" * size).encode()
    yield "escapes", b'"%b"' % (b"\\ud800" * (size // 6))


def packed_values(size):
    def listed(item, count):
        return b"\xdd" + struct.pack(">I", count) + item * count

    yield "a string among numbers", pack([0] * 4000 + ["x" * (size - 5000)])
    yield "numbers", listed(b"\x00", size)
    yield "rows of numbers", listed(listed(b"\x00", 4000), size // 4005)
    yield "rows of empty lists", listed(listed(b"\x90", 4000), size // 4005)
    yield "rows of empty maps", listed(listed(b"\x80", 4000), size // 4005)
    yield "rows of strings", listed(listed(b"\xa2ab", 4000), size // 12005)
    yield "a list that lies", b"\xdd\x7f\xff\xff\xff" + b"\x00" * size
    yield "nesting", b"\x91" * size + b"\x00"
    yield "an array of bytes", pack(np.zeros(size, np.uint8))
    yield "an array of pairs", pack(np.full((size // 4, 2), np.nan, np.float16))
    yield "bytes", pack(b"\xff" * size)


def requests(size):
    """Each one's name, path, content type and body."""
    texts, packed = list(json_values(size)), list(packed_values(size))
    for policy in policies():
        for route, field in (("act", "observation"), ("act_batch", "observations")):
            path = f"/v1/policies/{policy}/{route}"
            for name, value in texts:
                yield name, path, "json", b'{"%b":%b}' % (field.encode(), value)
            for name, value in packed:
                yield name, path, "msgpack", b"\x81" + pack(field) + value
    tensor = b'{"inputs":[{"name":"observation","datatype":"%b","shape":[1,4],"data":%b}]}'
    for name, value in texts:
        for kind in (b"FP32", b"BYTES"):
            yield name, "/v2/models/vector/infer", "json", tensor % (kind, value)
        yield name, "/v1/policies/live/act", "json", b'{"state":%b}' % value
    token = f"1.{linear(recurrent=True).version}.{'A' * size}"
    body = json.dumps({"observation": [0] * 4, "state": token}).encode()
    yield "a long token", "/v1/policies/vector/act", "json", body
