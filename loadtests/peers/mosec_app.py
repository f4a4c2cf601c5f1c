"""mosec with one ONNX Runtime call for each dynamic batch. It reads its own flags."""

import os

import numpy as np
import orjson
from mosec import Server, Worker

from peers.bare_graph import from_environment


class Act(Worker):
    def __init__(self):
        super().__init__()
        self._graph = from_environment()

    def deserialize(self, data):
        return orjson.loads(data)["observation"]

    def serialize(self, data):
        return orjson.dumps({"action": data})

    def forward(self, data):
        if self.max_batch_size == 1:  # it then passes one request, and not a list
            return self._graph.act(np.array([data], np.float32))[0].tolist()
        return self._graph.act(np.array(data, np.float32)).tolist()


if __name__ == "__main__":
    server = Server()
    workers, batch = int(os.environ["WORKERS"]), int(os.environ["BATCH"])
    server.append_worker(Act, num=workers, max_batch_size=batch, route="/predict")
    server.run()
