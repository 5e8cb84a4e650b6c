// The sidebar's panel: the switch, what each card holds, and where the last job's time went.
import { cardName } from "./devices.js";
import { bar, button, details, element, size, table } from "./dom.js";
import { EXPORT, exportCommand } from "./export.js";
import { lastJobSection } from "./last_job.js";
import { ask } from "./routes.js";
import { settingsSection } from "./settings.js";

const REFRESH_MILLISECONDS = 1500;
/** Each button's label, route and tooltip, and the states of the pool in which it can be pressed. */
const ACTIONS = [
  ["Free", "free", "Frees all the memory that Shardweave holds. The next job starts it again.", ["starting", "running"]],
  ["Restart", "restart", "Starts Shardweave afresh on the cards. The next job loads its models again.", ["stopped", "running"]],
];

const KINDS = { diffusion: "model", text_encoder: "text encoder", vae: "VAE", upscale_model: "upscale model" };
const WITHOUT_WORKERS = {
  stopped: "Shardweave holds nothing on the cards. It starts with the first job that needs it.",
  starting: "Shardweave is starting…",
};

let timer;

export const panel = {
  id: "shardweave",
  icon: "pi pi-microchip",
  title: "Shardweave",
  label: "GPUs",
  tooltip: "Shardweave: use all GPUs",
  type: "custom",

  render(place) {
    const body = element("div");
    const message = element("p.shardweave-problem");
    let latest;
    let failure;
    /** The latest press of a button, until it is answered. */
    let pressed;

    async function refresh() {
      const known = failure;
      const status = await ask("/shardweave/status").catch(() => null);
      if (known && status && (await hasPassed(known, status)) && failure === known) failure = null;
      if (message.textContent !== (failure?.message ?? "")) message.textContent = failure?.message ?? "";
      const state = pressed ? pressed.meanwhile : status?.pool.state;
      ACTIONS.forEach(([, , , states], at) => (buttons[at].disabled = !states.includes(state)));
      if (latest === JSON.stringify(status)) return; // or text could not be selected
      latest = JSON.stringify(status);
      const wereOpen = [...body.querySelectorAll("details")].map(({ open }) => open);
      body.replaceChildren(...(status ? sections(status) : ["ComfyUI does not answer."]));
      body.querySelectorAll("details").forEach((each, at) => (each.open = wereOpen[at]));
    }

    async function act(route) {
      const press = { meanwhile: route === "restart" ? "starting" : "ending" };
      pressed = press;
      failure = null;
      refresh();
      const error = await ask(`/shardweave/${route}`, { method: "POST" }).then(() => null, (error) => error);
      if (pressed !== press) return; // Free has cut this restart short
      pressed = null;
      failure = error;
      await refresh();
    }

    const buttons = ACTIONS.map(([label, route, title]) => button(label, () => act(route), title));
    const head = element("header", element("h2", "Shardweave"), buttons);
    const foot = element("footer", button(EXPORT, exportCommand.function, "Saves a copy of this workflow that opens in any ComfyUI."));
    place.replaceChildren(element("div.shardweave.shardweave-panel", head, message, settingsSection(), body, foot));
    clearInterval(timer);
    timer = setInterval(() => !document.hidden && body.checkVisibility() && refresh(), REFRESH_MILLISECONDS);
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

function sections(status) {
  const { pool, workers, models } = status;
  const isWhole = workers.every(({ state }) => state === "running"); // or the next job loads anew
  const held = isWhole ? models : [];
  const isAtWork = status.last_job.state === "running";
  const cards = workers.length ? [...workers.map((worker) => card(worker, held, isAtWork)), amounts(workers, held)] : [element("p", WITHOUT_WORKERS[pool.state])];
  return [lastJobSection(status), element("h3", "On the cards"), ...cards];
}

function card(worker, models, isAtWork) {
  const { total_bytes: total, free_bytes: free, offloaded_bytes: offloaded } = worker;
  const overflow = offloaded ? " Part of its models waits in RAM, which is slower." : "";
  const byState = {
    starting: element("p", "Starting…"),
    dead: element("p.shardweave-problem", "Shardweave has stopped on this card. The next job starts it again, as Restart does."),
    running: total > 0 && [bar(total - free, total), element("p", `Its memory is ${Math.round(100 - (100 * free) / total)}% full.${overflow}`)],
  };
  const held = models.filter((model) => model.device_bytes[worker.rank] > 0);
  return element(
    "section.shardweave-worker",
    element("h3", cardName(worker), worker.host && element("small", ` on ${worker.host}`)),
    byState[worker.state],
    isAtWork && worker.state === "running" && element("p.shardweave-task", element("b", task(worker))),
    held.map(({ file, kind }) => element("div", file, element("small", ` ${KINDS[kind] ?? kind}`))),
  );
}

function task({ place_in_queue: place }) {
  if (place === null) return "Nothing to do just now.";
  if (place === 0) return "Working on the running job.";
  return `Working ahead, on ${place === 1 ? "the next job" : `waiting job ${place}`} in the queue.`;
}

function amounts(workers, models) {
  const rows = (worker) => [
    ["Free", `${size(worker.free_bytes)} of ${size(worker.total_bytes)}`],
    ...models.map((model) => [model.file, size(model.device_bytes[worker.rank])]),
    ["Waiting in RAM", size(worker.offloaded_bytes)],
  ];
  return details(workers.map((worker) => table([`Worker ${worker.rank}`, worker.device], rows(worker))));
}
