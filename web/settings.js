// The switches and the cards' ticks. The server holds their state, for every page and script alike, so
// ComfyUI's settings only show them and store nothing.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { cardName, findDevices } from "./devices.js";
import { button, element, say } from "./dom.js";
import { ask } from "./routes.js";

export const SWITCH = "Use all GPUs for every workflow";

const CARDS = "Cards to use";
const SIDE_BY_SIDE = "Run queued jobs side by side";
const IDLE = "Free the cards when idle";
const LABELS = { all_workflows: SWITCH, devices: CARDS, side_by_side: SIDE_BY_SIDE, idle_minutes: IDLE };
const OFFERED = "Shardweave.Offered";
const EXPLANATION = "Your workflows need no change, whichever loaders they have. It takes effect at the next job.";
const ABOUT_QUEUE = "The next jobs start sampling early, so a queue ends sooner. Results and their order stay the same.";
const ABOUT_IDLE = "As if you pressed Free. The next job starts Shardweave again, and loads its models anew.";
const IDLE_MINUTES = [5, 15, 30, 60, 240];
const VIEWS = {
  toggle: () => toggle("all_workflows", isOn()),
  queue: () => toggle("side_by_side", Boolean(state?.side_by_side)),
  idle,
  cards,
};

/** The server's answer. It is undefined until that comes, and null if it has failed. */
let state;
/** The little that a page needs while it shows neither the switch nor the ticks. */
let brief;
let devices = [];
let failure;
let offer;

export const settings = [
  // ComfyUI lists the last one first.
  { id: "Shardweave.Cards", category: ["Shardweave", "GPUs", "Cards"], name: CARDS, type: () => view("cards") },
  { id: "Shardweave.Idle", category: ["Shardweave", "GPUs", "Idle"], name: IDLE, tooltip: ABOUT_IDLE, type: () => view("idle") },
  { id: "Shardweave.Queue", category: ["Shardweave", "GPUs", "Queue"], name: SIDE_BY_SIDE, tooltip: ABOUT_QUEUE, type: () => view("queue") },
  { id: "Shardweave.Switch", category: ["Shardweave", "GPUs", "Switch"], name: SWITCH, tooltip: EXPLANATION, type: () => view("toggle") },
  { id: OFFERED, name: "The switch has been offered", type: "hidden", defaultValue: false },
];

export function isOn() {
  return Boolean(brief?.on);
}

export function settingsSection() {
  return element(
    "section.shardweave-settings",
    element("label", element("b", SWITCH), view("toggle")),
    element("p", element("small", EXPLANATION)),
    element("label", element("b", SIDE_BY_SIDE), view("queue")),
    element("p", element("small", ABOUT_QUEUE)),
    element("label", element("b", IDLE), view("idle")),
    element("p", element("small", ABOUT_IDLE)),
    element("h3", CARDS),
    view("cards"),
  );
}

export async function watchSettings() {
  for (const name of ["shardweave.settings", "reconnected"]) api.addEventListener(name, refresh);
  await refresh();
  const { setting } = app.extensionManager;
  if (!brief || brief.gpus < 2 || setting.get(OFFERED)) return;
  setting.set(OFFERED, true);
  if (isOn() || brief.fixed) return;
  const text = `This machine has ${brief.gpus} GPUs. Use them all for every workflow?\nYou can change this later, in the GPUs panel.`;
  offer = say("info", text, { "Use all GPUs": accept, "No, thanks": () => {} });
}

async function accept() {
  await change({ all_workflows: true });
  say(failure ? "error" : "info", failure ?? "From the next job on, every workflow uses all GPUs.");
}

async function refresh() {
  brief = await ask("/shardweave/switch").catch(() => null);
  if (isOn()) offer?.remove();
  const places = () => document.querySelectorAll("[data-shardweave-view]");
  if (!places().length) return; // on Windows, the search for cards starts a process
  devices = (await findDevices()) ?? [];
  state = await ask("/shardweave/settings").catch(() => null);
  places().forEach(draw);
}

async function change(fields) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(fields) };
  failure = null;
  await ask("/shardweave/settings", options).catch((error) => (failure = error.message));
  await refresh();
}

function view(name) {
  const place = element("div.shardweave");
  place.dataset.shardweaveView = name;
  draw(place);
  refresh(); // the file may have been edited by hand
  return place;
}

function draw(place) {
  const fresh = VIEWS[place.dataset.shardweaveView]();
  const focused = [...place.querySelectorAll("input, select")].indexOf(document.activeElement);
  place.replaceChildren(...fresh);
  place.querySelectorAll("input, select")[focused]?.focus();
}

function checkbox(properties) {
  return Object.assign(element("input"), { type: "checkbox", ...properties });
}

function toggle(field, checked) {
  const disabled = !state || field in state.variables;
  const onchange = () => change({ [field]: !checked });
  return [checkbox({ role: "switch", ariaLabel: LABELS[field], checked, disabled, onchange })];
}

function idle() {
  const minutes = state?.idle_minutes ?? null;
  // A script or a variable may have set any number.
  const choices = [null, ...new Set([...IDLE_MINUTES, minutes ?? []].flat().sort((a, b) => a - b))];
  const options = choices.map((each) => new Option(each ? `After ${each} min` : "Never", "", false, each === minutes));
  const disabled = !state || "idle_minutes" in state.variables;
  const onchange = ({ target }) => change({ idle_minutes: choices[target.selectedIndex] });
  return [Object.assign(element("select", options), { ariaLabel: IDLE, disabled, onchange })];
}

function cards() {
  if (state === undefined) return [element("p", "Looking for cards…")];
  if (!state) return [element("p.shardweave-problem", "The settings could not be read. Reload the page.")];
  const fixed = Object.entries(state.variables).map(([field, variable]) =>
    element("p", element("small", `“${LABELS[field] ?? field}” is set by ${variable}, where ComfyUI is started.`)),
  );
  const problems = [failure ?? [], state.problems].flat().map((text) => element("p.shardweave-problem", text));
  if (!state.chosen_devices) return [element("p", `On the cluster: ${state.devices}`), ...fixed, ...problems];

  const chosen = state.chosen_devices;
  // Under --cpu, all have one name.
  const ticked = devices.filter(({ device }, at) => (device === "cpu" ? at < chosen.length : chosen.includes(device)));
  // A card that has gone has no tick to take away.
  const mend = state.problems.length && !("devices" in state.variables) ? [button("Use the ticked cards", () => choose(ticked))] : [];
  return [...devices.map((card) => tick(card, ticked)), ...fixed, ...problems, ...mend];
}

function tick(card, ticked) {
  const checked = ticked.includes(card);
  const isLast = checked && ticked.length === 1;
  const disabled = isLast || !card.device || "devices" in state.variables;
  const onchange = () => choose(devices.filter((each) => ticked.includes(each) !== (each === card)));
  const words = element("span", cardName(card), !checked && card.left_out && element("small", card.left_out));
  const label = element("label.shardweave-tick", checkbox({ checked, disabled, onchange }), words);
  return Object.assign(label, { title: isLast ? "At least one card is needed." : "" });
}

/** `auto` is kept where it means the same, since it will take a new card too. */
function choose(cards) {
  const isAuto = devices.every((each) => cards.includes(each) === !each.left_out);
  change({ devices: isAuto || !cards.length ? "auto" : cards.map(({ device }) => device).join() });
}
