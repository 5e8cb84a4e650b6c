// Shows the inspector's report in its node. It is kept in a property, and so in the workflow.
import { addDisplay, bar, element, grow, size, table } from "./dom.js";

const PROPERTY = "shardweave_report";
const MOST_SCALES = 10;

export function addReport(node) {
  const box = addDisplay(node, "report", () => (node.properties[PROPERTY] ? 300 : 50)).element;
  const show = () => {
    const report = node.properties[PROPERTY];
    try {
      box.replaceChildren(...(report ? parts(report) : ["Run the workflow to read the file."]));
    } catch {
      box.replaceChildren("The saved report is damaged. Run the workflow to read the file again.");
    }
  };
  after(node, "onConfigure", show);
  after(node, "onExecuted", (output) => {
    node.properties[PROPERTY] = output[PROPERTY]?.[0];
    show();
    node.size = [Math.max(node.size[0], 420), node.size[1]];
    grow(node);
  });
  show();
}

function after(node, name, action) {
  const before = node[name];
  node[name] = function (...given) {
    before?.apply(this, given);
    action(...given);
  };
}

function parts(report) {
  const scales = [
    ...report.missing_scales.map((name) => `${name}: it is missing.`),
    ...Object.entries(report.odd_scales).map(([name, problem]) => `${name}: ${problem}.`),
  ];
  if (scales.length > MOST_SCALES) {
    scales.splice(MOST_SCALES, Infinity, `And ${scales.length - MOST_SCALES} more.`);
  }
  const kind = report.family && !report.is_diffusion_model ? ", not a diffusion model" : "";
  const memory = report.memory.map((m) => [m.workers, size(m.weight_bytes), size(m.sampling_bytes)]);
  return [
    element("h3", report.file),
    element("p", `${report.family ?? "Unknown family"}${kind}. ${size(report.bytes)}.`),
    amounts("Dtype", report.dtypes),
    amounts("Quantized format", report.formats),
    scales.map((line) => element("p.shardweave-problem", line)),
    table(["Workers", "Weights on each", "With buffers"], memory),
    report.split ? element("p", report.split) : [],
    report.fits === null ? [] : element("p", verdict(report)),
  ].flat();
}

function amounts(title, byName) {
  const entries = Object.entries(byName);
  const total = entries.reduce((sum, [, { bytes }]) => sum + bytes, 0);
  const rows = entries.map(([name, a]) => [name, a.tensors, size(a.bytes), bar(a.bytes, total)]);
  return rows.length ? table([title, "Tensors", "Size", "Share"], rows) : [];
}

function verdict({ fits, widening_bytes: widening }) {
  const saved = widening ? ` Widened to bfloat16, they would take ${size(widening)} more.` : "";
  return `The weights ${fits ? "fit" : "must be offloaded on"} this machine.${saved}`;
}
