// What each card did during a job, from its start on the left to its end on the right.
import { cardName } from "./devices.js";
import { duration, element } from "./dom.js";

/** In the order of a slice's shares. What is left of a slice is idle. */
const ACTIVITIES = { busy: "Busy", exchanging: "Exchanging", waiting_for_weights: "Waiting for weights", idle: "Idle" };

export function timelinePart({ timeline, seconds, early_calls: early, calls_for_others: others }) {
  // A job whose work was all done before its turn would seem to have left the cards idle.
  if (!timeline.some((card) => !early || card.seconds.busy > 0)) return null;
  const notes = [
    "What ComfyUI does by itself, such as saving a video, counts as idle.",
    others > 0 && "Work for later jobs counts as busy.",
    early > 0 && "What was done before this job began is not shown.",
  ];
  const legend = Object.entries(ACTIVITIES).map(([key, name]) => element("span", element(`i.shardweave-${key}`), name));
  return element(
    "div.shardweave-timeline",
    timeline.flatMap((card) => row(card, seconds)),
    element("p.shardweave-legend", legend),
    element("p", element("small", notes.filter(Boolean).join(" "))),
  );
}

function row(card, total) {
  const { seconds, slices } = card;
  const keys = Object.keys(ACTIVITIES);
  const slice = (shares) => element("span", shares.map((share, at) => filled(keys[at], share)));
  const strip = element("div.shardweave-strip.shardweave-idle", slices.map(slice));
  strip.role = "img";
  strip.title = keys.map((key) => `${ACTIVITIES[key]}: ${duration(seconds[key])}`).join("\n");
  return [element("p", element("span", cardName(card)), element("span", `${Math.round((100 * seconds.busy) / total || 0)}% busy`)), strip];
}

function filled(activity, share) {
  const part = element(`i.shardweave-${activity}`);
  part.style.height = `${100 * share}%`;
  return share > 0 && part;
}
