// Changes a node's type in a workflow's saved form.
//
// That form is the front end's most stable interface, is the same inside subgraphs, and also holds
// the nodes of packs that are not installed, such as a GGUF loader. What the new type has no place
// for is kept in a property, and comes back with the old type.

/** The id that links give for the inputs of the subgraph that they are in. */
export const SUBGRAPH_INPUTS = "-10";

const ORIGIN = "shardweave_origin";
const RENAMED = { gguf_name: "unet_name", unet_name: "gguf_name" };
const LINK = ["id", "origin_id", "origin_slot", "target_id", "target_slot", "type"];
const UNSET = ["default", false, null];

/** The type that the node had before its last swap, if that left anything to come back. */
export function formerType(node) {
  return node.properties?.[ORIGIN]?.type;
}

/**
 * The node keeps its id, and with it its output's links and any widget that a subgraph shows.
 * `shared` is how many of its values both types take. Returns a sentence for each that is set aside.
 */
export function retype(workflow, graph, node, type, shared) {
  const former = formerType(node) === type ? node.properties[ORIGIN] : {};
  const sample = LiteGraph.createNode(type);
  const values = node.widgets_values ?? [];
  const others = values.slice(shared);
  const defaults = sample.widgets.slice(shared).map(({ value }) => value);
  node.widgets_values = [...values.slice(0, shared), ...(former.others ?? defaults)];
  delete node.widgets_values_named; // the same values again, under the old type's names

  const before = node.inputs ?? [];
  node.inputs = sample.inputs.map(({ name, type, widget, shape }) => {
    const kept = before.find((input) => input.name === name);
    const renamed = before.find((input) => input.name === RENAMED[name]);
    return kept ?? { name, type, shape, widget: widget && { name }, link: renamed?.link ?? null };
  });
  sample.onRemoved?.();

  const remarks = others
    .filter((value) => !UNSET.includes(value))
    .map((value) => `${sample.title} has no setting for ${value}. Swapping back restores it.`);
  const links = [];
  for (const { name, link: id } of before) {
    const link = graph.links.find((other) => field(other, "id") === id);
    if (!link) continue;
    const slot = node.inputs.findIndex((input) => input.link === id);
    if (slot >= 0) {
      link[Array.isArray(link) ? LINK.indexOf("target_slot") : "target_slot"] = slot;
      continue;
    }
    const source = { id: field(link, "origin_id"), slot: field(link, "origin_slot") };
    links.push({ name, ...source, output: outputOf(graph, source)?.name });
    const but = reroutesOf(graph).some(({ linkIds }) => linkIds?.includes(id)) ? ", without its reroutes" : "";
    remarks.push(`${sample.title} has no input ${name}, so that link is gone. Swapping back restores it${but}.`);
    unlink(graph, id);
  }
  for (const link of former.links ?? []) {
    if (!relink(workflow, graph, node, link)) {
      remarks.push(`The link into ${link.name} of ${sample.title} could not be restored: its source is gone.`);
    }
  }

  const { [ORIGIN]: _, cnr_id, aux_id, ver, ...properties } = node.properties ?? {};
  node.properties = { ...properties, ...former.pack, "Node name for S&R": type };
  if (!node.type.startsWith("Shardweave") || remarks.length) {
    node.properties[ORIGIN] = { type: node.type, others, links, pack: { cnr_id, aux_id, ver } };
  }
  node.type = type;
  return remarks;
}

function unlink(graph, id) {
  const without = (ids) => ids?.filter((other) => other !== id);
  graph.links = graph.links.filter((link) => field(link, "id") !== id);
  for (const output of graph.nodes.flatMap((node) => node.outputs ?? [])) {
    output.links = without(output.links);
  }
  for (const point of [...(graph.inputs ?? []), ...reroutesOf(graph)]) {
    point.linkIds = without(point.linkIds);
  }
}

/** Returns whether it could: the source may have been deleted, or the node pasted elsewhere. */
function relink(workflow, graph, node, link) {
  const output = outputOf(graph, link);
  const slot = node.inputs.findIndex(({ name }) => name === link.name);
  if (!output || output.name !== link.output || slot < 0) return false;
  const id = newLinkId(workflow);
  const fields = [id, link.id, link.slot, node.id, slot, node.inputs[slot].type];
  const asArray = graph === workflow && workflow.version < 1;
  graph.links.push(asArray ? fields : Object.fromEntries(LINK.map((name, index) => [name, fields[index]])));
  (output[String(link.id) === SUBGRAPH_INPUTS ? "linkIds" : "links"] ??= []).push(id);
  node.inputs[slot].link = id;
  return true;
}

/** A workflow and its subgraphs count their links together. */
function newLinkId(workflow) {
  const states = [workflow, ...(workflow.definitions?.subgraphs ?? [])].flatMap(({ state }) => state ?? []);
  const id = 1 + Math.max(workflow.last_link_id ?? 0, ...states.map(({ lastLinkId }) => lastLinkId));
  if ("last_link_id" in workflow) workflow.last_link_id = id;
  for (const state of states) state.lastLinkId = id;
  return id;
}

function outputOf(graph, { id, slot }) {
  if (String(id) === SUBGRAPH_INPUTS) return graph.inputs?.[slot];
  return graph.nodes.find((node) => String(node.id) === String(id))?.outputs?.[slot];
}

function reroutesOf(graph) {
  return graph.reroutes ?? graph.extra?.reroutes ?? [];
}

/** A workflow's own links are arrays, and those of its subgraphs are objects. */
function field(link, name) {
  return link[Array.isArray(link) ? LINK.indexOf(name) : name];
}
