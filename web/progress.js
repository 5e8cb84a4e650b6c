// Says on the running node what the pool is doing. ComfyUI itself draws the bar.
import { app } from "../../scripts/app.js";
import { addDisplay, grow } from "./dom.js";

const shown = new WeakMap();

/** `node` is a path through subgraphs, such as 3:12. Empty `text` takes the note away. */
export function showProgress({ node: path, text }) {
  let node;
  for (const id of String(path).split(":")) {
    node = (node ? node.subgraph : (app.rootGraph ?? app.graph))?.getNodeById(id);
    if (!node) return;
  }
  if (shown.has(node)) {
    const { widget, size } = shown.get(node);
    shown.delete(node);
    node.removeWidget(widget);
    node.setSize(size);
  }
  if (text) {
    const size = [...node.size];
    const widget = addDisplay(node, "progress", () => 44);
    widget.element.append(`${text}…`);
    shown.set(node, { widget, size });
    grow(node);
  }
}
