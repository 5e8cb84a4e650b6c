// The sidebar's panel: the workers, their models, the layout, and where the time went.
import { bar, element, size, table } from "./dom.js";
import { noticeText } from "./notices.js";
import { ask } from "./routes.js";

const REFRESH_MILLISECONDS = 1500;
/** Each button's label, route and tooltip, and the states of the pool in which it can be pressed. */
const ACTIONS = [
  ["Free", "free", "Ends the workers, and frees all their memory. The next job starts new ones.", ["starting", "running"]],
  ["Restart", "restart", "Starts new workers. The next job loads its model again.", ["running"]],
];

const KINDS = { diffusion: "diffusion", text_encoder: "text encoder", vae: "VAE" };
const WITHOUT_WORKERS = {
  stopped: "No workers are running. They start with the first job that needs them.",
  starting: "The workers are starting…",
};

let timer;

export const panel = {
  id: "shardweave",
  icon: "pi pi-microchip",
  title: "Shardweave",
  label: "GPUs",
  tooltip: "Shardweave: workers, memory and time",
  type: "custom",

  render(place) {
    const body = element("div");
    const message = element("p.shardweave-problem");
    let latest;
    let failure;
    let busy = false;

    async function refresh() {
      const known = failure;
      const status = await ask("/shardweave/status").catch(() => null);
      if (known && status && (await hasPassed(known, status)) && failure === known) failure = null;
      if (message.textContent !== (failure?.message ?? "")) message.textContent = failure?.message ?? "";
      ACTIONS.forEach(([, , , states], at) => (buttons[at].disabled = busy || !states.includes(status?.pool.state)));
      if (latest === JSON.stringify(status)) return; // or text could not be selected
      latest = JSON.stringify(status);
      body.replaceChildren(...(status ? sections(status) : ["ComfyUI does not answer."]));
    }

    async function act(route) {
      busy = true;
      failure = null;
      refresh();
      await ask(`/shardweave/${route}`, { method: "POST" }).catch((error) => (failure = error));
      busy = false;
      await refresh();
    }

    const buttons = ACTIONS.map(([label, route, title]) =>
      Object.assign(element("button", label), { title, onclick: () => act(route) }),
    );
    const head = element("header", element("h2", "Shardweave"), buttons);
    place.replaceChildren(element("div.shardweave.shardweave-panel", head, message, body));
    clearInterval(timer);
    timer = setInterval(() => body.checkVisibility() && refresh(), REFRESH_MILLISECONDS);
    refresh();
  },

  destroy: () => clearInterval(timer),
};

/** A refusal during a job holds until the queue is empty, and any other failure until workers run. */
async function hasPassed(failure, status) {
  if (failure.status !== 409) return status.pool.state === "running";
  const queue = await ask("/prompt").catch(() => null);
  return queue?.exec_info.queue_remaining === 0;
}

function sections({ pool, workers, models, notices, last_call: call, last_run: run, last_job: job }) {
  const isWhole = workers.every(({ state }) => state === "running"); // or the next job loads anew
  const held = isWhole ? models : [];
  return [
    workers.length ? workers.map((worker) => card(worker, held)) : element("p", WITHOUT_WORKERS[pool.state]),
    notices.map((notice) => element("p.shardweave-notice", noticeText(notice))),
    Object.keys(job.stages).length ? [element("h3", "Last job"), times(stagesOf(job))] : [],
    call && held.some(({ kind }) => kind === "diffusion") ? [element("h3", "Layout"), element("p.shardweave-reason", call.reason)] : [],
    run ? [element("h3", `Last run, ${run.calls} model calls`), times(partsOf(run))] : [],
  ].flat();
}

function card(worker, models) {
  const { total_bytes: total, free_bytes: free, offloaded_bytes: offloaded } = worker;
  const place = [worker.device, worker.host].filter(Boolean).join(" on ");
  const memory = `${size(free)} of ${size(total)} free${offloaded ? `, ${size(offloaded)} in RAM` : ""}`;
  const details = {
    starting: element("p", "Starting…"),
    dead: element("p.shardweave-problem", "This worker has died. The next job starts new ones, as Restart does."),
    running: total > 0 && [bar(total - free, total), element("p", memory)],
  };
  return element(
    "section.shardweave-worker",
    element("h3", `${worker.rank}. ${worker.name || "Worker"} `, element("small", place)),
    details[worker.state],
    table(null, models.map((model) => [model.file, KINDS[model.kind] ?? model.kind, size(model.device_bytes[worker.rank])])),
  );
}

function stagesOf(job) {
  return Object.entries(job.stages).map(([name, seconds]) => [name[0].toUpperCase() + name.slice(1), seconds]);
}

function partsOf(run) {
  return [
    ["Compute", run.compute_seconds],
    ["Attention exchange", run.exchange_seconds, run.attention_bytes + run.token_bytes],
    ["Waiting for weights", run.weights_seconds, run.gathered_bytes],
    ["Transport", run.transport_seconds, run.transport_bytes],
  ];
}

function times(parts) {
  const total = parts.reduce((sum, [, seconds]) => sum + seconds, 0);
  const row = ([name, seconds, bytes]) => [
    [name, bar(seconds, total)],
    `${seconds.toFixed(2)} s`,
    bytes === undefined ? "" : size(bytes),
  ];
  return table(null, parts.map(row));
}
