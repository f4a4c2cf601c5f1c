"""Calls the server at argv[1] with KServe's own client, and prints what it got as JSON."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput


async def main(url, rows):
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:

        async def infer(binary, **options):
            tensor = InferInput("observation", list(rows.shape), "FP32")
            tensor.set_data_from_numpy(rows, binary_data=binary)
            answer = await client.infer(
                url, InferRequest("cartpole", [tensor], **options), "cartpole"
            )
            return {it.name: it.as_numpy().tolist() for it in answer.outputs}

        wanted = [RequestedOutput("probabilities", parameters={"binary_data": True})]
        return {
            "up": [await client.is_server_live(url), await client.is_server_ready(url)],
            "ready": [await client.is_model_ready(url, it) for it in ("cartpole", "other")],
            "json": await infer(False),
            "binary": await infer(True, parameters={"binary_data_output": True}),
            "named": await infer(True, request_outputs=wanted, parameters={"explore": True}),
        }


print(json.dumps(asyncio.run(main(sys.argv[1], np.array(json.loads(sys.argv[2]), np.float32)))))
