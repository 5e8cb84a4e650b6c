// Builds the page's parts. Strings always become text and never markup: files choose some of them.
import { app } from "../../scripts/app.js";

const TOAST_MILLISECONDS = 20_000;

/** `kind` is a tag, with classes after dots. */
export function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child != null && child !== false));
  return made;
}

export function table(titles, rows) {
  const row = (tag, cells) => element("tr", cells.map((cell) => element(tag, cell)));
  return element("table", titles && row("th", titles), rows.map((cells) => row("td", cells)));
}

export function bar(part, whole) {
  const fill = element("span");
  fill.style.width = `${Math.min(100, (100 * part) / whole || 0)}%`;
  return element("span.shardweave-bar", fill);
}

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export function baseName(path) {
  return String(path).split(/[\\/]/).at(-1);
}

export function say(severity, detail) {
  app.extensionManager.toast.add({ severity, summary: "Shardweave", detail, life: TOAST_MILLISECONDS });
}

/** A part of a node that only shows something: it is neither saved nor sent with a job. */
export function addDisplay(node, name, height) {
  const box = element(`div.shardweave.shardweave-${name}`);
  const options = { serialize: false, hideOnZoom: false, getMinHeight: height };
  const widget = node.addDOMWidget(`shardweave_${name}`, "shardweave", box, options);
  widget.serialize = false;
  return widget;
}
