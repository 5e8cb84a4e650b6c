// Says on the running node what the pool is doing. ComfyUI itself draws the bar.
import { api } from "../../scripts/api.js";
import { onJobEvent } from "./jobs.js";
import { setNotes } from "./notes.js";

export function watchProgress() {
  onJobEvent("shardweave.progress", (job, { node: path, text }) =>
    setNotes("progress", text ? [{ job, path, text: `${text}…` }] : []),
  );
  api.addEventListener("reconnecting", () => setNotes("progress", [])); // its end may never be told
}
