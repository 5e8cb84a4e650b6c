"""The panel's timeline and comparison. Every test also fails on an error in the console."""

import re

import pytest
from playwright.sync_api import expect

from shardweave.sharding.tools.harness.graph import Graph
from support import mixes
from support.browser import READABLE
from support.comfy import RING, wait_until
from support.queues import Way
from support.scene import WAN

MARKUP = "<img src=x onerror=window.marked=1>"


@pytest.mark.by_default("canvas")
@pytest.mark.usefixtures("either_mode")
def test_the_last_job_is_named_and_has_a_timeline_and_a_comparison(front, comfy, panel):
    graph = comfy.add_ours(Graph(), WAN, RING)
    [sampler] = (key for key, node in graph.nodes.items() if node["class_type"] == "KSampler")
    graph.nodes[sampler]["_meta"] = {"title": MARKUP}
    front.open_prompt(graph.nodes)
    front.run()
    job = panel.locator(".shardweave-job")
    expect(job.locator("> h3")).to_have_text(re.compile(r"Last job: test \d+, \d+:\d\d"))
    expect(job).to_contain_text("Finished in")
    expect(job).to_contain_text(f"{MARKUP} (node {sampler}) ran on 2 GPUs, each with a part of")
    expect(job.get_by_role("img")).to_have_count(2)
    for activity in ("busy", "exchanging"):
        parts = job.locator(f".shardweave-strip .shardweave-{activity}")
        assert parts.evaluate_all("parts => parts.some((part) => parseFloat(part.style.height))")
    expect(job.get_by_text("Predicted")).to_be_hidden()

    job.get_by_role("button", name="Compare with one GPU").click()
    expect(job).to_contain_text("Measured: ")
    [call] = comfy.status()["last_job"]["comparison"]["calls"]
    expect(job).to_contain_text(f"{call['one_gpu_seconds'] / call['seconds']:.2f}\u00d7 the speed")
    expect(job).to_contain_text("The results differ by less than 0.01%.")
    expect(job.locator(".shardweave-comparison td").first).to_contain_text(MARKUP)
    assert front.contrast(panel) >= READABLE
    assert not front.page.evaluate("window.marked")

    comfy.forget()
    expect(job).to_contain_text("A later job was cached, or ran without Shardweave.")
    expect(job.get_by_role("button", name="Compare with one GPU")).to_be_disabled()


def test_each_card_names_its_job_and_a_job_says_that_it_ran_early(front, comfy, panel):
    def queue(seed, **changes):
        recipe = mixes.Recipe(mixes.UNET, seed, **changes)
        graph = mixes.workflow(recipe, seed, comfy.library, Way(shard=1))
        return comfy.request("/prompt", {"prompt": graph.nodes})["prompt_id"]

    def calls_for_others():
        return comfy.status()["last_job"]["calls_for_others"]

    job = panel.locator(".shardweave-job")
    tasks = panel.locator(".shardweave-task")
    running = "Working on the running job."
    try:
        queue(0, ending="cancel")
        second = queue(1, ending="cancel")
        expect(tasks).to_have_text([running, "Working ahead, on the next job in the queue."])
        assert comfy.status()["workers"][1]["job"] == second
        expect(job).to_contain_text("It shared the GPUs with later jobs")
        expect(job).to_contain_text("Work for later jobs counts as busy.")
        assert front.contrast(panel) >= READABLE
        comfy.request("/queue", {"delete": [second]})
        expect(tasks).to_have_text([running, "Nothing to do just now."])  # a UNet is not split

        before = calls_for_others()
        queue(2, steps=3)
        wait_until(lambda: calls_for_others() >= before + 3, 60)
        comfy.request("/interrupt", {})
        expect(job).to_contain_text("Finished in")
    finally:
        comfy.request("/queue", {"clear": True})
        comfy.request("/interrupt", {})
    expect(job).to_contain_text("its sampling was done ahead")
    expect(job).to_contain_text("ran side by side with other samplers, on 2 GPUs in all.")
    expect(tasks).to_have_count(0)
    expect(job).not_to_contain_text("0% busy")

    job.get_by_role("button", name="Compare with one GPU").click()
    expect(job).to_contain_text("Measured: ")
    expect(job).to_contain_text("The comparison times this job alone.")
    calls = comfy.status()["last_job"]["comparison"]["calls"]
    assert [call["distance"] for call in calls if "KSampler" in call["node"]] == [0]
    assert front.contrast(panel) >= READABLE
