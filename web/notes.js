// Notes that hang below nodes. They lie in a layer over the canvas and are no widgets, which would
// change their nodes' sizes, and so the workflow and its history.
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";

const NARROWEST = 280;

const layer = element("div.shardweave-notes");
const byKind = new Map();
const boxes = new Map();
let frame;

/** Replaces all notes of a `kind`, which is also their CSS class. Each is `{job, path, text}`. */
export function setNotes(kind, notes) {
  byKind.set(kind, notes.map((note) => ({ ...note, kind })));
  if (!layer.isConnected) app.canvas.canvas.parentElement.append(layer);
  cancelAnimationFrame(frame);
  draw();
}

/** In each frame, since nothing tells of all that moves a node, hides it or makes it anew. */
function draw() {
  const notes = [...byKind.values()].flat();
  const byNode = new Map();
  for (const note of notes) {
    const node = note.job.nodesTo(note.path).find(({ graph }) => graph === app.canvas.graph);
    if (node) byNode.set(node, [...(byNode.get(node) ?? []), note]);
  }
  for (const [node, { box }] of boxes) {
    if (byNode.has(node)) continue;
    box.remove();
    boxes.delete(node);
  }
  for (const [node, own] of byNode) place(boxOf(node, own), node);
  if (notes.length) frame = requestAnimationFrame(draw);
}

function boxOf(node, notes) {
  if (!boxes.has(node)) boxes.set(node, { box: layer.appendChild(element("div.shardweave")), notes: [] });
  const shown = boxes.get(node);
  if (notes.length !== shown.notes.length || notes.some((note, index) => note !== shown.notes[index])) {
    shown.notes = notes;
    // A subgraph's node stands for all that it holds, and several of those may have the same note.
    const distinct = new Map(notes.map((note) => [note.text, note]));
    shown.box.replaceChildren(...[...distinct.values()].map(({ kind, text }) => line(kind, text)));
  }
  return shown.box;
}

function line(kind, text) {
  const onclick = () => setNotes(kind, byKind.get(kind).filter((note) => note.text !== text));
  const hide = Object.assign(element("button"), { title: "Hide this note", onclick });
  return element(`p.shardweave-${kind}`, element("span", text), hide);
}

function place(box, node) {
  const { scale, offset } = app.canvas.ds;
  const [left, top, width, height] = node.getBounding();
  const x = (left + offset[0]) * scale;
  const y = (top + height + offset[1]) * scale;
  box.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  box.style.width = `${Math.max(width, NARROWEST)}px`;
}
