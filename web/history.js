// Edits of the workflow that is showing, each as one step of its undo history.
import { app } from "../../scripts/app.js";

const activeTracker = () => app.extensionManager.workflow.activeWorkflow?.changeTracker;

export function savedForm() {
  return JSON.parse(JSON.stringify(app.rootGraph.serialize()));
}

/** Records what has changed since the last step, as the front end does after a click. */
export function recordEdit() {
  const tracker = activeTracker();
  (tracker.captureCanvasState ?? tracker.checkState).call(tracker);
}

/** Loads an edited saved form, as an undo would. */
export async function replaceWorkflow(data) {
  const tracker = activeTracker();
  recordEdit();
  await tracker.updateState([data], tracker.undoQueue);
  tracker.redoQueue.length = 0;
  // Nodes grow to fit their new inputs, which the next click would record as a further step.
  for (const _ of ["drawn", "measured"]) await new Promise(requestAnimationFrame);
  if (tracker === activeTracker()) tracker.activeState = savedForm();
}
