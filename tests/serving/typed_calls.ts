// Calls to the policies of api/typed_policies.py. tsc fails if an expected error is not one.
import assert from "node:assert/strict";
import { client as crewClient } from "./crew/client.gen.js";
import * as crew from "./crew/index.js";
import { client as everyClient } from "./every/client.gen.js";
import * as every from "./every/index.js";
import { client as needyClient } from "./needy/client.gen.js";
import * as needy from "./needy/index.js";

for (const client of [crewClient, everyClient, needyClient]) {
  client.setConfig({ baseUrl: process.argv[2] });
}

const observation: every.Observation = {
  grid: [[[0, 1, 2], [3, 4, 5]], [[6, 7, 8], [9, 10, 255]]],
  level: 0.5,
  gear: -1,
  dials: [1, 4],
  switches: [0, 1],
  shares: [0.25, 0.75],
  pair: [1, [true]],
  note: "hi",
  queue: [3, 0],
  stacked: { at: [[0, 1]] },
  units: [{ health: 99 }],
};
const row: needy.Observation = [1, 0, 0, 0];

const one = await every.act({ body: { observation } });
const action: typeof observation | undefined = one.data?.action;
assert.deepEqual(action, observation);

const body = { observations: [observation, observation] };
const many = await every.actBatch({ body });
assert.deepEqual(many.data?.actions, body.observations);

const start = { observation: row, state: null, prev_reward: null, agent_id: "red" } as const;
const first = (await needy.act({ body: start })).data!;
const second = await needy.act({
  body: { ...start, state: first.state, prev_reward: 1, include: ["probabilities"] },
});
const probabilities: number[] | undefined = second.data?.probabilities;
assert.equal(probabilities?.length, 2);

const step = await crew.actAgents({ body: { observations: { bow: row, cox: 2 }, state: null } });
const call: 0 | 1 | 2 | undefined = step.data?.actions.cox;
assert.equal(call, 2);

function neverCalled() {
  // @ts-expect-error: an axis too few
  every.act({ body: { observation: { ...observation, grid: [[0, 1, 2]] } } });
  // @ts-expect-error: not one of the choices
  every.act({ body: { observation: { ...observation, gear: 2 } } });
  // @ts-expect-error: each dial has its own range
  every.act({ body: { observation: { ...observation, dials: [4, 1] } } });
  // @ts-expect-error: keys are missing
  every.act({ body: { observation: { level: 0.5 } } });
  // @ts-expect-error: too short
  needy.act({ body: { ...start, observation: [0, 0, 0] } });
  // @ts-expect-error: no state
  needy.act({ body: { observation: row, prev_reward: 1, agent_id: "red" } });
  // @ts-expect-error: no previous reward
  needy.act({ body: { observation: row, state: null, agent_id: "red" } });
  // @ts-expect-error: no such agent
  needy.act({ body: { ...start, agent_id: "green" } });
  // @ts-expect-error: it has no Q-values
  needy.act({ body: { ...start, include: ["q_values"] } });
  // @ts-expect-error: another module's observation
  crew.actAgents({ body: { observations: { cox: row }, state: null } });
  needy.rewards({
    // @ts-expect-error: the final observation is too short
    body: { rewards: [{ episode_id: "a", step: 0, reward: 1, agent_id: "red", observation: [0] }] },
  });
}
