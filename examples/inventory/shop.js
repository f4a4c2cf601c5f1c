// The shop of inventory.py, as a simulator: it reads one JSON object a line, and answers with one.
const BUSY = [0.5, 0.5, 0.5, 0.75, 1.0, 2.25, 1.5];
let config, day, stock, state;

const random = () => (state = (state * 48271) % 2147483647) / 2147483647;
const poisson = (mean) => ((mean += Math.log(random())) < 0 ? 0 : 1 + poisson(mean));
const observe = () => [stock / 40, ...BUSY.map((_, weekday) => Number(weekday === day % 7))];

require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { reset, step } = JSON.parse(line);
  if (reset) {
    [config, day, stock, state] = [reset.config, 0, 0, ((reset.seed + 1) * 2654435761) % 2147483647];
    return console.log(JSON.stringify({ observation: observe() }));
  }
  const ordered = Math.min(2 * step.action, 40 - stock);
  const wanted = poisson(config.demand * BUSY[day++ % 7]);
  const sold = Math.min(wanted, stock + ordered);
  stock += ordered - sold;
  const cost = ordered + config.holding * stock;
  const answer = { observation: observe(), reward: 2 * sold - cost, terminated: false, truncated: day === 28 };
  console.log(JSON.stringify({ ...answer, info: { cost, sold_out: wanted > sold } }));
});
