// Runs a file from `policyserve export --format onnx`, and compares it with its proof.
// Usage: node replay.js policy.onnx
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const file = process.argv[2];
const proof = JSON.parse(readFileSync(file.replace(/\.onnx$/i, ".proof.json"), "utf8"));
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync(file));

let agreed = 0;
for (const { seed, steps } of proof.episodes) {
  // Zeros start an episode.
  let state = new ort.Tensor(new Float32Array(proof.state_size), [1, proof.state_size]);
  for (const [number, step] of steps.entries()) {
    const inputs = proof.state_size ? { state } : {};
    for (const [name, { type, shape }] of Object.entries(proof.inputs)) {
      inputs[name] = new ort.Tensor(type, step[name], [1, ...shape]);
    }
    const outputs = await session.run(inputs);
    state = outputs.next_state;

    for (const name of Object.keys(proof.actions)) {
      const action = Array.from(outputs[name].data, Number); // integers come as BigInt
      const agrees = (expected, i) =>
        Math.abs(action[i] - expected) <= proof.tolerance * Math.max(1, Math.abs(expected));
      if (!step[name].every(agrees)) {
        console.error(`Seed ${seed}, step ${number}: ${name} is ${action}, not ${step[name]}.`);
        process.exit(1);
      }
    }
    agreed++;
  }
}
console.log(`All ${agreed} actions agree with ${proof.played_by}.`);
