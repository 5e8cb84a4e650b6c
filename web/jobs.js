// Knows which workflow each job came from. The server's events name only a job and a node's id, and
// every open workflow has nodes of those ids.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { ask } from "./routes.js";

const MOST_JOBS = 200;

const queued = new Map();
const asked = new Map();
const unanswered = new Set();

class Job {
  /** `prompt` is in the API's format. `tab` is unknown for a job from before the page was loaded. */
  constructor(prompt, workflowId, tab) {
    this.prompt = prompt;
    this.workflowId = workflowId;
    this.tab = tab;
  }

  get isShowing() {
    const active = app.extensionManager.workflow.activeWorkflow;
    const tracker = active?.changeTracker;
    // While a tab is being opened, the graph is no longer that of the active one.
    if (!tracker || (tracker.isLoadingGraph ?? tracker.constructor.isLoadingGraph)) return false;
    if (!app.rootGraph.nodes.length) return false;
    return this.tab ? this.tab === active : this.workflowId === app.rootGraph.id;
  }

  get isClosed() {
    return this.tab ? !app.extensionManager.workflow.openWorkflows.includes(this.tab) : !this.workflowId;
  }

  hasWorkflowOf(other) {
    return this.tab === other.tab && this.workflowId === other.workflowId;
  }

  /**
   * `path` leads through subgraphs, as 3:12 does. Gives their nodes and then the node itself, or
   * nothing if the workflow is not showing, or no longer has that node.
   */
  nodesTo(path) {
    if (!this.isShowing) return [];
    const nodes = [];
    for (const id of path.split(":")) {
      nodes.push((nodes.length ? nodes.at(-1)?.subgraph : app.rootGraph)?.getNodeById(id));
    }
    return nodes.at(-1) && nodes.at(-1).type === this.prompt[path]?.class_type ? nodes : [];
  }
}

/** `onAnswer(job, errorsByNode)` is called for each job that the server takes or refuses. */
export function watchQueue(onAnswer) {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = function (number, data, ...rest) {
    const job = new Job(data.output, data.workflow?.id, app.extensionManager.workflow.activeWorkflow);
    const reply = queuePrompt.call(this, number, data, ...rest);
    const noted = reply
      .catch((refusal) => refusal.response)
      .then((answer) => {
        unanswered.delete(noted);
        if (answer?.prompt_id) remember(queued, answer.prompt_id, job);
        onAnswer(job, answer?.node_errors ?? {});
      });
    unanswered.add(noted);
    return reply;
  };
}

/**
 * A short job's events come before the answer that tells its id, so this waits for that. Calls for
 * one job return in their order.
 */
export function jobOf(id) {
  if (!asked.has(id)) {
    remember(asked, id, Promise.allSettled(unanswered).then(() => queued.get(id) ?? fromServer(id)));
  }
  return asked.get(id);
}

/** Calls `action(job, detail)` for each such event. */
export function onJobEvent(name, action) {
  api.addEventListener(name, async ({ detail }) => action(await jobOf(detail.prompt_id), detail));
}

async function fromServer(id) {
  const queue = await ask("/queue").catch(() => null);
  const running = queue?.queue_running.find(([, other]) => other === id);
  const entry = running ?? (await ask(`/history/${encodeURIComponent(id)}`).catch(() => null))?.[id]?.prompt;
  const [, , prompt = {}, extra] = entry ?? [];
  return new Job(prompt, extra?.extra_pnginfo?.workflow?.id);
}

function remember(table, id, value) {
  table.set(id, value);
  if (table.size > MOST_JOBS) table.delete(table.keys().next().value);
}
