// Lists the machine's devices on the layout node.
import { api } from "../../scripts/api.js";
import { addDisplay, element, grow, size } from "./dom.js";

let asked;

export async function listDevices(node) {
  let devices = [];
  const box = addDisplay(node, "devices", () => 30 + 16 * Math.max(devices.length, 1)).element;
  try {
    devices = await (asked ??= api.fetchApi("/shardweave/devices").then((reply) => reply.json()));
  } catch {
    asked = undefined;
    box.append("The devices could not be listed.");
  }
  box.append(...devices.map((d) => element("div", element("b", d.device), ` ${d.name}, ${size(d.bytes)}`)));
  grow(node);
}
