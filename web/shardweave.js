// The pack's one extension. ComfyUI imports every file here, and the others only export.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { listDevices } from "./devices.js";
import { element } from "./dom.js";
import { addReport } from "./inspector.js";
import { panel } from "./panel.js";
import { showProgress } from "./progress.js";
import { commands, menuItems } from "./swap.js";

const DECORATIONS = { ShardweaveInspector: addReport, ShardweaveLayout: listDevices };

app.registerExtension({
  name: "shardweave",
  commands,
  menuCommands: [{ path: ["Shardweave"], commands: commands.map(({ id }) => id) }],
  getNodeMenuItems: menuItems,

  init() {
    const href = new URL("shardweave.css", import.meta.url);
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
  },

  setup() {
    app.extensionManager.registerSidebarTab(panel);
    api.addEventListener("shardweave.progress", ({ detail }) => showProgress(detail));
  },

  nodeCreated(node) {
    DECORATIONS[node.comfyClass]?.(node);
  },
});
