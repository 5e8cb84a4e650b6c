// Makes stock nodes multi-GPU, and back.
//
// It edits the workflow in its saved form, and loads that as an undo would. That form is the front
// end's most stable interface, is the same inside subgraphs, and also holds the nodes of packs that
// are not installed, such as a GGUF loader.
import { app } from "../../scripts/app.js";

const CLIP_LOADERS = ["CLIPLoader", "DualCLIPLoader", "TripleCLIPLoader", "QuadrupleCLIPLoader"];
const OTHER_TWINS = ["CheckpointLoaderSimple", "VAELoader", "LTXAVTextEncoderLoader", "LTXVAudioVAELoader"];
const STOCK = {
  ShardweaveLoader: "UNETLoader",
  ShardweaveVAEDecode: "VAEDecodeTiled",
  ...Object.fromEntries([...CLIP_LOADERS, ...OTHER_TWINS].map((type) => [`Shardweave${type}`, type])),
};
const GGUF = {
  ShardweaveLoader: "UnetLoaderGGUF",
  ...Object.fromEntries(CLIP_LOADERS.map((type) => [`Shardweave${type}`, `${type}GGUF`])),
};
const OURS = {
  ...Object.fromEntries([STOCK, GGUF].flatMap(Object.entries).map(([ours, other]) => [other, ours])),
  UnetLoaderGGUFAdvanced: "ShardweaveLoader",
  LoaderGGUF: "ShardweaveLoader",
};
const RENAMED = { gguf_name: "unet_name", unet_name: "gguf_name" };
const ORIGIN = "shardweave_origin";
const LINK = ["id", "origin_id", "origin_slot", "target_id", "target_slot"];

export const commands = [
  ["ToMultiGPU", "Make this workflow multi-GPU", OURS],
  ["ToStock", "Make this workflow single-GPU again", STOCK],
].map(([name, label, kinds]) => ({
  id: `Shardweave.${name}`,
  label,
  function: () => swap((node) => Object.hasOwn(kinds, node.type)),
}));

export function menuItems(node) {
  const forth = Object.hasOwn(OURS, node.type);
  if (!forth && !Object.hasOwn(STOCK, node.type)) return [];
  const chosen = (saved, graph) => String(saved.id) === String(node.id) && graph.id === node.graph.id;
  const content = forth ? "Make multi-GPU (Shardweave)" : "Make single-GPU again";
  return [{ content, callback: () => swap(chosen) }];
}

async function swap(chosen) {
  const data = JSON.parse(JSON.stringify((app.rootGraph ?? app.graph).serialize()));
  let swapped = 0, found = 0;
  for (const graph of [data, ...(data.definitions?.subgraphs ?? [])]) {
    for (const node of graph.nodes.filter((node) => chosen(node, graph))) {
      found += 1;
      swapped += Object.hasOwn(OURS, node.type) ? toOurs(node, graph) : toStock(node, graph);
    }
  }
  if (!found) say("info", "This workflow has no node to swap.");
  if (!swapped) return;
  const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker;
  await tracker.updateState([data], tracker.undoQueue);
}

function toOurs(node, graph) {
  const type = OURS[node.type];
  if (node.type.includes("GGUF") && type === "ShardweaveLoader") {
    const [file, ...others] = node.widgets_values;
    (node.properties ??= {})[ORIGIN] = { type: node.type, others };
    node.widgets_values = [file, "default"];
  }
  return retype(node, graph, type);
}

function toStock(node, graph) {
  const values = node.widgets_values;
  const file = values.find((value) => /\.gguf$/i.test(value));
  if (!file) return retype(node, graph, STOCK[node.type]);
  const { type, others } = node.properties?.[ORIGIN] ?? { type: GGUF[node.type], others: [] };
  if (!LiteGraph.registered_node_types[type]) {
    say("warn", `Stock ComfyUI cannot load ${file}, and no GGUF loader is installed.`);
    return false;
  }
  if (node.type === "ShardweaveLoader") node.widgets_values = [file, ...others];
  return retype(node, graph, type);
}

/** The node keeps its id, and with it its output's links and any widget that a subgraph shows. */
function retype(node, graph, type) {
  const before = node.inputs ?? [];
  const sample = LiteGraph.createNode(type);
  node.inputs = sample.inputs.map(({ name, type, widget, shape }) => {
    const kept = before.find((input) => input.name === name);
    const renamed = before.find((input) => input.name === RENAMED[name]);
    return kept ?? { name, type, shape, widget: widget && { name }, link: renamed?.link ?? null };
  });
  sample.onRemoved?.();
  for (const { name, link } of before.filter((input) => input.link != null)) {
    const slot = node.inputs.findIndex((input) => input.link === link);
    if (slot >= 0) {
      const saved = graph.links.find((other) => field(other, "id") === link);
      saved[Array.isArray(saved) ? LINK.indexOf("target_slot") : "target_slot"] = slot;
    } else {
      unlink(graph, link);
      say("info", `${sample.title} has no input ${name}, so that link is gone.`);
    }
  }
  if (Object.hasOwn(STOCK, node.type)) delete node.properties?.[ORIGIN];
  node.type = type;
  node.properties = { ...node.properties, "Node name for S&R": type };
  for (const name of ["cnr_id", "aux_id", "ver"]) delete node.properties[name]; // the old pack's
  return true;
}

function unlink(graph, id) {
  const without = (ids) => ids?.filter((other) => other !== id);
  graph.links = graph.links.filter((link) => field(link, "id") !== id);
  for (const output of graph.nodes.flatMap((node) => node.outputs ?? [])) {
    output.links = without(output.links);
  }
  for (const point of [graph.inputs, graph.reroutes, graph.extra?.reroutes].flatMap((all) => all ?? [])) {
    point.linkIds = without(point.linkIds);
  }
}

/** A workflow's own links are arrays, and those of its subgraphs are objects. */
function field(link, name) {
  return link[Array.isArray(link) ? LINK.indexOf(name) : name];
}

function say(severity, detail) {
  app.extensionManager.toast.add({ severity, summary: "Shardweave", detail, life: 6000 });
}
