// The sidebar's panel: the workers, their models, the layout, and where the time went.
import { api } from "../../scripts/api.js";
import { bar, element, size, table } from "./dom.js";

const REFRESH_MILLISECONDS = 1500;
const ACTIONS = [
  ["Free", "free", "Ends the workers, and frees all their memory. The next job starts new ones."],
  ["Restart", "restart", "Starts new workers. The next job loads its model again."],
];

const KINDS = { diffusion: "diffusion", text_encoder: "text encoder", vae: "VAE" };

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
    let latest, busy = false;

    async function refresh() {
      const status = await ask("status").catch(() => null);
      for (const button of buttons) button.disabled = busy || !status?.workers.length;
      if (latest === JSON.stringify(status)) return; // or text could not be selected
      latest = JSON.stringify(status);
      body.replaceChildren(...(status ? sections(status) : ["ComfyUI does not answer."]));
    }

    async function act(route) {
      busy = true;
      message.textContent = "";
      refresh();
      await ask(route, { method: "POST" }).catch((error) => (message.textContent = error.message));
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

async function ask(route, options) {
  const reply = await api.fetchApi(`/shardweave/${route}`, options);
  const data = await reply.json();
  if (!reply.ok) throw new Error(data.error);
  return data;
}

function sections({ workers, models, notices, last_call: call, last_run: run, last_job: job }) {
  const none = element("p", "No workers are running. They start with the first job that needs them.");
  return [
    workers.length ? workers.map((worker) => card(worker, models)) : none,
    notices.map(({ cause, slowdown, remedy }) => element("p.shardweave-notice", `${cause}: ${slowdown} ${remedy}`)),
    Object.keys(job.stages).length ? [element("h3", "Last job"), times(stagesOf(job))] : [],
    call ? [element("h3", "Layout"), element("p.shardweave-reason", call.reason)] : [],
    run ? [element("h3", `Last run, ${run.calls} model calls`), times(partsOf(run))] : [],
  ].flat();
}

function card(worker, models) {
  const { total_bytes: total, free_bytes: free, offloaded_bytes: offloaded } = worker;
  const place = [worker.device, worker.host].filter(Boolean).join(" on ");
  const memory = `${size(free)} of ${size(total)} free${offloaded ? `, ${size(offloaded)} in RAM` : ""}`;
  return element(
    "section.shardweave-worker",
    element("h3", `${worker.rank}. ${worker.name || "Starting"} `, element("small", place)),
    total > 0 && [bar(total - free, total), element("p", memory)],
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
