// Makes stock nodes multi-GPU, and back, and says what it swapped, what it left, and why.
import { app } from "../../scripts/app.js";
import { say } from "./dom.js";
import { replaceWorkflow, savedForm } from "./history.js";
import { SUBGRAPH_INPUTS, formerType, retype } from "./retype.js";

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
/** How many values a GGUF loader has in common with ours: its files, and an encoder's `type`. */
const SHARED_WITH_GGUF = {
  ShardweaveLoader: 1,
  ShardweaveCLIPLoader: 2,
  ShardweaveDualCLIPLoader: 3,
  ShardweaveTripleCLIPLoader: 3,
  ShardweaveQuadrupleCLIPLoader: 4,
};
const NO_STOCK_TWIN = {
  ShardweaveLayout: "Stock loaders take no layout. Delete it, or keep it for the way back.",
  ShardweaveSampler: "No stock node samples several seeds. With a stock model, it runs them in turn.",
  ShardweaveInspector: "No stock node does that. It uses no GPU.",
};
const MODEL_FILE = /\.(safetensors|sft|gguf|ckpt|pth?|bin)$/i;

const FORTH = {
  name: "ToMultiGPU",
  label: "Make this workflow multi-GPU",
  item: "Make multi-GPU (Shardweave)",
  types: OURS,
  choose: chooseOurs,
  nothing: "This workflow loads no model from a file, so there is nothing to spread over GPUs.",
};
const BACK = {
  name: "ToStock",
  label: "Make this workflow single-GPU again",
  item: "Make single-GPU again",
  types: STOCK,
  choose: chooseStock,
  nothing: "This workflow has no Shardweave node, so it is single-GPU already.",
};

export const commands = [FORTH, BACK].map((way) => ({
  id: `Shardweave.${way.name}`,
  label: way.label,
  function: () => swap(way, () => true),
}));

/** For a subgraph's node, they swap all that it holds. */
export function menuItems(clicked) {
  const nodes = withInner(clicked);
  const isChosen = (saved, graph) => nodes.some((node) => isSavedAs(node, saved, graph));
  return [FORTH, BACK]
    .filter(({ types }) => nodes.some(({ type }) => Object.hasOwn(types, type)))
    .map((way) => ({ content: way.item, callback: () => swap(way, isChosen) }));
}

function withInner(node) {
  return [node, ...(node.subgraph?.nodes.flatMap(withInner) ?? [])];
}

function isSavedAs(node, saved, graph) {
  return String(saved.id) === String(node.id) && graph.id === node.graph.id;
}

async function swap(way, isChosen) {
  const workflow = savedForm();
  const graphs = [workflow, ...(workflow.definitions?.subgraphs ?? [])];
  const swapped = [];
  const remarks = [];
  const left = new Map();
  for (const graph of graphs) {
    for (const node of graph.nodes.filter((node) => isChosen(node, graph))) {
      if (graphs.some(({ id }) => id === node.type)) continue; // a subgraph's nodes come in their turn
      const { type, reason } = way.choose(node, graph);
      const title = titleOf(node.type);
      if (reason) left.set(reason, [...(left.get(reason) ?? []), title]);
      if (!type) continue;
      const isGguf = `${node.type}${type}`.includes("GGUF");
      const shared = isGguf ? SHARED_WITH_GGUF[way === FORTH ? type : node.type] : Infinity;
      remarks.push(...retype(workflow, graph, node, type, shared));
      swapped.push(title);
      const copies = graphs.flatMap(({ nodes }) => nodes).filter((other) => other.type === graph.id).length;
      if (copies > 1) remarks.push(`The subgraph ${graph.name} is used ${copies} times, and all have changed.`);
    }
  }
  if (swapped.length) await replaceWorkflow(workflow);
  const lines = [
    swapped.length ? `Swapped ${listed(swapped)}.` : "Nothing was swapped.",
    ...[...left].map(([reason, titles]) => `Left ${listed(titles)}. ${reason}`),
    ...new Set(remarks),
  ];
  if (!swapped.length && !left.size) lines.push(way.nothing);
  say("info", lines.join("\n"));
}

/** Gives the `type` to swap to, or the `reason` against, or neither for a node of no concern. */
function chooseOurs(node) {
  if (Object.hasOwn(STOCK, node.type)) return { reason: "That is multi-GPU already." };
  if (Object.hasOwn(OURS, node.type)) return ifInstalled(OURS[node.type], "Shardweave has none for this ComfyUI.");
  return isLoader(node) ? { reason: "Shardweave has no such loader, so ComfyUI loads that as before." } : {};
}

function chooseStock(node, graph) {
  if (Object.hasOwn(NO_STOCK_TWIN, node.type)) return { reason: NO_STOCK_TWIN[node.type] };
  if (!Object.hasOwn(STOCK, node.type)) return {};
  const file = valuesOf(node, graph).find((value) => /\.gguf$/i.test(value));
  if (!file) return ifInstalled(STOCK[node.type], "This ComfyUI has no such stock node.");
  const type = formerType(node)?.includes("GGUF") ? formerType(node) : GGUF[node.type];
  return ifInstalled(type, `Stock ComfyUI cannot load ${file}, and no GGUF loader is installed.`);
}

/** Those that a job would use: a subgraph's node may hand in others than the saved node has. */
function valuesOf(saved, graph) {
  const nodes = app.rootGraph.nodes.flatMap(withInner);
  const valueOf = (node, { name, value }) => {
    const link = node.graph.getLink(node.inputs.find(({ widget }) => widget?.name === name)?.link);
    if (String(link?.origin_id) !== SUBGRAPH_INPUTS) return value;
    const outer = nodes.find(({ subgraph }) => subgraph?.id === node.graph.id);
    const shown = outer.widgets.find((widget) => widget.name === node.graph.inputs[link.origin_slot].name);
    return shown ? valueOf(outer, shown) : value;
  };
  const node = nodes.find((node) => isSavedAs(node, saved, graph));
  return node?.widgets?.map((widget) => valueOf(node, widget)) ?? saved.widgets_values ?? [];
}

function ifInstalled(type, reason) {
  return LiteGraph.registered_node_types[type] ? { type } : { reason };
}

/** It names a model file and gives more than text. A LoRA's node is none: it patches our models too. */
function isLoader({ inputs = [], outputs = [], widgets_values: values }) {
  return (
    Object.values(values ?? []).some((value) => MODEL_FILE.test(value)) &&
    outputs.some((output) => !["STRING", "COMBO"].includes(output.type)) &&
    !inputs.some((input) => ["MODEL", "CLIP"].includes(input.type))
  );
}

function titleOf(type) {
  return LiteGraph.registered_node_types[type]?.title ?? type;
}

function listed(titles) {
  const counted = (title) => {
    const count = titles.filter((other) => other === title).length;
    return count > 1 ? `${title} ×${count}` : title;
  };
  return [...new Set(titles)].map(counted).join(", ");
}
