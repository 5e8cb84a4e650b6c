// Compare with one GPU: the button, and what it has measured.
import { api } from "../../scripts/api.js";
import { button, duration, element, say, table } from "./dom.js";
import { ask } from "./routes.js";

const EXPLANATION =
  "Repeats this job's prompts, sampling and decoding on one GPU, and then on all. That takes " +
  "several times as long as the job. It saves nothing, and ComfyUI's cancel button stops it.";
const ALONE = "The comparison times this job alone. It leaves out what is gained by running jobs or list entries side by side.";
/** Smaller differences between two timings are chance. */
const NOISE = 0.05;

export function comparisonPart({ state, can_compare: canCompare, comparison, early_calls: early, calls_for_others: others }) {
  if (state === "running" || !(canCompare || comparison)) return null;
  const isBusy = ["queued", "running"].includes(comparison?.state);
  const start = button(isBusy ? "Comparing…" : "Compare with one GPU", () => compare(start));
  start.disabled = isBusy || !canCompare;
  return element("div.shardweave-comparison", start, ...outcome(comparison), early + others > 0 && element("p", element("small", ALONE)));
}

async function compare(start) {
  start.disabled = true;
  await ask(`/shardweave/compare?client_id=${api.clientId}`, { method: "POST" }).catch((error) => {
    say("error", error.message);
    start.disabled = false;
  });
}

function outcome(comparison) {
  if (comparison?.state === "failed") return [element("p.shardweave-problem", `The comparison failed. ${comparison.error}`)];
  if (comparison?.state !== "finished") return [element("p", element("small", EXPLANATION))];
  const { calls, left_out: leftOut } = comparison;
  const both = calls.filter((call) => call.one_gpu_seconds !== null);
  const tooLarge = calls.find((call) => call.one_gpu_seconds === null);
  return [
    both.length > 0 && element("p", element("b", `Measured: ${gain(both)}.`), ` ${likeness(both)}`),
    tooLarge && element("p", `One GPU ran out of memory in ${tooLarge.node}.`),
    table(["", "One GPU", "All"], rows(calls)),
    leftOut > 0 && element("p", `This covers ${calls.length} of the job's ${calls.length + leftOut} uses of a model.`),
  ];
}

const sum = (calls, field) => calls.reduce((total, call) => total + call[field], 0);

function gain(calls) {
  const [one, all] = [sum(calls, "one_gpu_seconds"), sum(calls, "seconds")];
  const ratio = `${(one / all).toFixed(2)}× the speed of one GPU`;
  const verdict = one / all > 1 + NOISE ? "faster" : one / all < 1 - NOISE ? "slower" : "no faster";
  return `${verdict}, at ${ratio} (${duration(all)} in place of ${duration(one)})`;
}

function likeness(calls) {
  const distance = Math.max(...calls.map((call) => call.distance));
  if (!distance) return "The results are identical.";
  return `The results differ by ${distance < 1e-4 ? "less than 0.01" : Number((100 * distance).toPrecision(2))}%.`;
}

/** One for each node. */
function rows(calls) {
  return [...new Set(calls.map(({ node }) => node))].map((node) => {
    const own = calls.filter((call) => call.node === node);
    const fits = own.every((call) => call.one_gpu_seconds !== null);
    return [node, fits ? duration(sum(own, "one_gpu_seconds")) : "No room", duration(sum(own, "seconds"))];
  });
}
