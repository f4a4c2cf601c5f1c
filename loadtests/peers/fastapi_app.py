"""FastAPI with ONNX Runtime: typed bodies, and an `async` route that hops to no thread."""

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

from peers.bare_graph import from_environment


class Question(BaseModel):
    observation: list[float]


class Answer(BaseModel):
    action: int | list[float]


app = FastAPI()
graph = from_environment()


@app.post("/predict")
async def predict(question: Question) -> Answer:
    return Answer(action=graph.act(np.array([question.observation], np.float32))[0].tolist())
