"""ComfyUI's real front end in headless Chromium, which can reach nothing but the test's server."""

import programs

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.VueNodes.Enabled": False,
    "Comfy.Workflow.Persist": False,
}
# The front end would ask other hosts for the sizes of downloads, and for missing nodes' packs.
_STAY_HERE = """{
    const here = (url) => new URL(url.url ?? url, location).host === location.host ? url : "data:,";
    const ask = fetch, open = XMLHttpRequest.prototype.open;
    window.fetch = (url, ...rest) => ask(here(url), ...rest);
    XMLHttpRequest.prototype.open = function (method, url, ...rest) {
        return open.call(this, method, here(url), ...rest);
    };
}"""


def launch(playwright):
    path = programs.browser()
    assert path, "These tests need Chromium. Run them by tests/run.py, which fetches it."
    return playwright.chromium.launch(executable_path=path, args=_FLAGS)


class FrontEnd:
    """`errors` are the console's, and the page's own, since the front end finished starting."""

    def __init__(self, browser, comfy):
        self.comfy = comfy
        self.errors = []
        self.page = page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.set_default_timeout(120_000)
        comfy.request("/settings", _SETTINGS)
        page.add_init_script(_STAY_HERE)
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("console", self._note)
        page.goto(comfy.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        # It misses ComfyUI's own templates, which the tests do not install.
        self.errors[:] = [error for error in self.errors if "hardweave" in error]

    def _note(self, message):
        if message.type == "error":
            self.errors.append(f"{message.text} {message.location['url']}")

    def open(self, workflow):
        """In a new tab, with the lists of files as they are now."""
        self.page.evaluate(
            """async (workflow) => {
                const store = app.extensionManager.workflow;
                const others = [...store.openWorkflows];
                await app.loadGraphData(workflow, true, true, `test ${Date.now()}`);
                for (const other of others) await store.closeWorkflow(other);
            }""",
            workflow,
        )

    def saved(self):
        return self.page.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")

    def prompt(self):
        return self.page.evaluate("async () => (await app.graphToPrompt()).output")

    def missing_nodes(self):
        graphs = [saved := self.saved(), *saved.get("definitions", {}).get("subgraphs", [])]
        known = {*self.page.evaluate("Object.keys(LiteGraph.registered_node_types)")}
        known |= {graph["id"] for graph in graphs}
        return {node["type"] for graph in graphs for node in graph["nodes"]} - known

    def use_vue_nodes(self, wanted):
        self.page.evaluate(
            "v => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', v)", wanted
        )

    def right_click(self, kind, item):
        """On the title of the one such node in the graph that is showing."""
        x, y = self.page.evaluate(
            """async (kind) => {
                const node = app.canvas.graph.nodes.find((node) => node.type === kind);
                app.canvas.centerOnNode(node);
                for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);
                return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] - 12]);
            }""",
            kind,
        )
        self.page.mouse.click(x, y, button="right")
        self.page.get_by_text(item, exact=True).click()

    def wait_for_node(self, kind):
        self.page.wait_for_function(
            "k => app.canvas.graph.nodes.some((n) => n.type === k)", arg=kind
        )

    def run(self):
        """Presses Run, and returns once the job has succeeded."""
        ending = self.page.evaluate(
            """() => new Promise((resolve) => {
                for (const name of ["execution_success", "execution_error"]) {
                    app.api.addEventListener(name, (event) => resolve([name, event.detail]));
                }
                app.queuePrompt(0).then((sent) => sent === false && resolve(["refused"]));
            })"""
        )
        assert ending[0] == "execution_success", ending
