// Plays one episode of CartPole with a served policy: node dist/play.js [URL]
import { randomUUID } from "node:crypto";
import { client } from "./policy/client.gen.js";
import { act, describePolicy, rewards } from "./policy/index.js";
import type { Action, ActRequest, Observation } from "./policy/index.js";

// The physics of Gymnasium's CartPole-v1. Your simulator goes here.
function simulate([x, speed, angle, spin]: Observation, action: Action): Observation {
  const [sin, cos, dt] = [Math.sin(angle), Math.cos(angle), 0.02];
  const push = ((action === 1 ? 10 : -10) + 0.05 * spin ** 2 * sin) / 1.1;
  const turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - (0.1 * cos ** 2) / 1.1));
  const acceleration = push - (0.05 * turn * cos) / 1.1;
  return [x + dt * speed, speed + dt * acceleration, angle + dt * spin, spin + dt * turn];
}

client.setConfig({
  baseUrl: process.argv[2] ?? "http://127.0.0.1:8000",
  auth: process.env.POLICYSERVE_API_KEY,
});
const { data: policy } = await describePolicy({ throwOnError: true });

const episode_id = randomUUID();
let observation: Observation = [0, 0, 0.02, 0];
let state: string | null = null;
let step = 0;
for (let done = false; !done; step++) {
  const body: ActRequest = { observation, state, episode_id, step };
  const { data: answer } = await act({ body, throwOnError: true });
  observation = simulate(observation, answer.action);
  state = answer.state;
  const terminated = Math.abs(observation[0]) > 2.4 || Math.abs(observation[2]) > Math.PI / 15;
  const truncated = step === 499;
  done = terminated || truncated;
  if (policy.keeps_log) {
    const body = { episode_id, step, reward: 1, terminated, truncated, observation };
    await rewards({ body, throwOnError: true });
  }
}
console.log(`The pole stayed up for ${step} steps.`);
