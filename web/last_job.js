// The panel's part on the last job that used the GPUs: its name, notices, timeline and comparison.
import { comparisonPart } from "./comparison.js";
import { bar, details, duration, element, size, table } from "./dom.js";
import { jobOf } from "./jobs.js";
import { noticeText } from "./notices.js";
import { timelinePart } from "./timeline.js";

const ENDINGS = {
  running: "Running for",
  finished: "Finished in",
  failed: "Failed after",
  cancelled: "Cancelled after",
  unknown: "Ran for",
};

export function lastJobSection({ last_job: job }) {
  if (!job.id) return element("section");
  return element(
    "section.shardweave-job",
    title(job),
    element("p", `${ENDINGS[job.state]} ${duration(job.seconds)}.`, !job.is_latest && " A later job was cached, or ran without Shardweave."),
    company(job),
    job.notices.map((notice) => element("p.shardweave-notice", noticeText(notice))),
    job.samplers.filter(({ call }) => call).map((sampler) => howItWasShared(sampler, job)),
    timelinePart(job),
    comparisonPart(job),
    details(figures(job)),
  );
}

function title(job) {
  const workflow = element("span");
  jobOf(job.id).then(({ tab }) => tab && workflow.append(`${tab.filename}, `));
  return element("h3", "Last job: ", workflow, new Date(job.began * 1000).toLocaleTimeString());
}

/** Why it took less time than it would alone, or more. */
function company({ early_calls: early, calls_for_others: others }) {
  const sentences = [
    early > 0 && "Some or all of its sampling was done ahead, beside the job or list entry before it. That part took no extra time.",
    others > 0 && "It shared the GPUs with later jobs or list entries. It may be faster alone, but together they end sooner.",
  ].filter(Boolean);
  return sentences.map((sentence) => element("p.shardweave-company", sentence));
}

function howItWasShared({ node, call }, job) {
  const parts = call.ulysses * call.ring;
  const ways = [parts > 1 && "a part of the picture", call.replicas > 1 && "its own prompts or pictures"];
  const gpus = parts * call.replicas;
  if (call.replicas > 1 && job.early_calls + job.calls_for_others > 0) return element("p", `${node} ran side by side with other samplers, on ${gpus} GPUs in all.`);
  const how = gpus > 1 ? `${gpus} GPUs, each with ${ways.filter(Boolean).join(" and ")}` : "one GPU";
  return element("p", `${node} ran on ${how}.`);
}

function figures(job) {
  const stages = Object.entries(job.stages).map(([name, seconds]) => [name[0].toUpperCase() + name.slice(1), seconds]);
  const causes = job.notices.filter((notice) => notice.details).map((notice) => element("p", `${notice.cause}: ${notice.details}`));
  return [...causes, times(stages), ...job.samplers.flatMap(samplerDetails)];
}

function samplerDetails({ node, file, call, run }) {
  return [
    element("h3", `${node} `, element("small", file)),
    call && element("p.shardweave-reason", call.reason),
    run.calls > 0 &&
      times([
        [`Computing, in ${run.calls} model ${run.calls === 1 ? "call" : "calls"}`, run.compute_seconds],
        ["Exchanging", run.exchange_seconds, run.attention_bytes + run.token_bytes],
        ["Waiting for weights", run.weights_seconds, run.gathered_bytes],
        ["To and from ComfyUI", run.transport_seconds, run.transport_bytes],
      ]),
  ];
}

function times(parts) {
  const total = parts.reduce((sum, [, seconds]) => sum + seconds, 0);
  const row = ([name, seconds, bytes]) => [[name, bar(seconds, total)], duration(seconds), bytes === undefined ? "" : size(bytes)];
  return table(null, parts.map(row));
}
