"""The switch and the cards' ticks. Every test also fails on an error in the console."""

import shutil

import pytest
from playwright.sync_api import expect

from shardweave.sharding.tools.harness.graph import Graph
from support import encoders
from support.browser import READABLE
from support.comfy import wait_until
from support.scene import WAN

ROUTE = "/shardweave/settings"
SWITCH = "Use all GPUs for every workflow"
QUEUE = "Run queued jobs side by side"
CARDS = [("RTX 4090", ""), ("RTX <i>3090</i>", ""), ("Radeon", "It is built into the processor.")]


@pytest.fixture(autouse=True)
def settings_file(comfy):
    folder = comfy.base / "user/__shardweave"
    yield folder / "settings.json"
    comfy.request(ROUTE, {"all_workflows": False, "devices": "auto"})  # which the page hears of
    shutil.rmtree(folder)


@pytest.fixture
def new_machine(front, comfy):
    """One with `CARDS`, whose user opens ComfyUI for the first time."""
    comfy.request("/pretended_cards", CARDS)
    comfy.request("/settings", {"Shardweave.Offered": False})
    front.load()
    yield
    comfy.request("/pretended_cards", [])
    front.load()


def stores(front, action):
    with front.page.expect_response(lambda r: r.request.method == "POST" and ROUTE in r.url):
        action()
    return front.comfy.request(ROUTE)


def test_the_switch_is_one_in_the_panel_in_comfyuis_settings_and_on_the_server(front, comfy, panel):
    switch = panel.get_by_role("switch", name=SWITCH)
    expect(switch).not_to_be_checked()
    assert not front.page.evaluate("app.extensionManager.setting.get('Shardweave.Offered')")
    assert stores(front, panel.get_by_text(SWITCH).click)["all_workflows"] is True
    expect(switch).to_be_checked()
    assert front.contrast(panel) >= READABLE

    front.command("Comfy.ShowSettingsDialog")
    dialog = front.page.get_by_role("dialog")
    dialog.get_by_text("Shardweave", exact=True).click()
    expect(dialog.get_by_role("switch", name=SWITCH)).to_be_checked()
    tick = dialog.locator(".shardweave-tick").first
    wait_until(lambda: front.contrast(tick) >= READABLE, 10)  # the dialog may still be drawing
    assert stores(front, dialog.get_by_role("checkbox").last.click)["devices"] == "cpu"
    assert stores(front, dialog.get_by_role("switch", name=SWITCH).click)["all_workflows"] is False
    assert stores(front, dialog.get_by_role("switch", name=QUEUE).click)["side_by_side"] is False
    front.page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    expect(switch).not_to_be_checked()
    expect(panel.get_by_role("checkbox").first).to_be_disabled()
    expect(panel.get_by_role("switch", name=QUEUE)).not_to_be_checked()
    assert stores(front, panel.get_by_text(QUEUE).click)["side_by_side"] is True

    idle = panel.get_by_role("combobox", name="Free the cards when idle")
    assert stores(front, lambda: idle.select_option(label="After 30 min"))["idle_minutes"] == 30
    comfy.request(ROUTE, {"idle_minutes": 45})
    expect(idle.locator(":checked")).to_have_text("After 45 min")
    assert stores(front, lambda: idle.select_option(label="Never"))["idle_minutes"] is None

    comfy.request(ROUTE, {"all_workflows": True})  # as a script would
    expect(switch).to_be_checked()
    front.open_prompt({"1": {"class_type": "EmptyImage", "inputs": {}}})
    assert "It still runs on all GPUs" in front.command("Shardweave.ToStock")


@pytest.mark.by_default("vue")
@pytest.mark.usefixtures("either_mode")
def test_with_the_switch_on_a_stock_workflow_uses_the_cards_and_stays_stock(front, comfy, panel):
    graph = comfy.add_stock(Graph(), WAN, cached=False)
    encoder = encoders.write(comfy.library, "clip_l")
    clip = graph.add("CLIPLoader", clip_name=encoder, type="stable_diffusion", device="cpu")
    graph.add("PreviewAny", source=graph.add("CLIPTextEncode", clip=clip, text="a fox"))
    comfy.forget()
    front.open_prompt(graph.nodes)
    stores(front, panel.get_by_role("switch", name=SWITCH).click)
    front.run()
    model = comfy.library.checkpoint(WAN.model, WAN.form)
    expect(panel.locator(".shardweave-worker")).to_contain_text([model] * 2)
    expect(front.page.locator(".shardweave-notes p")).to_contain_text([encoder])
    [job] = comfy.request("/history?max_items=1").values()
    assert "workflow" in job["prompt"][3]["extra_pnginfo"]  # which a saved picture gets
    assert "shardweave" not in str(job["prompt"]).lower()


@pytest.mark.thorough
@pytest.mark.parametrize(("answer", "is_on"), [("Use all GPUs", True), ("No, thanks", False)])
@pytest.mark.usefixtures("new_machine")
def test_a_machine_with_several_gpus_is_offered_the_switch_once(front, comfy, answer, is_on):
    offer = front.page.locator(".shardweave-toast-info", has_text="This machine has 2 GPUs")
    assert front.contrast(offer) >= READABLE
    assert comfy.request(ROUTE)["all_workflows"] is False
    offer.get_by_role("button", name=answer).click()
    expect(offer).to_have_count(0)
    if is_on:
        expect(front.page.get_by_text("every workflow uses all GPUs")).to_be_visible()
    assert comfy.request(ROUTE)["all_workflows"] is is_on
    comfy.request(ROUTE, {"all_workflows": False})
    with front.page.expect_response("**/shardweave/switch"):
        front.load()
    front.history()  # some frames later
    assert front.toasts() == []


@pytest.mark.thorough
@pytest.mark.usefixtures("new_machine")
def test_each_card_has_a_tick_and_one_that_has_gone_is_named(front, comfy, panel, settings_file):
    ticks = panel.locator(".shardweave-tick")
    expect(ticks).to_have_text(
        ["GPU 0: RTX 4090", "GPU 1: RTX <i>3090</i>", f"GPU 2: Radeon{CARDS[2][1]}"]
    )
    assert front.contrast(panel) >= READABLE
    for card, devices in ((0, "cuda:1"), (2, "cuda:1,cuda:2"), (0, "cuda:0,cuda:1,cuda:2")):
        assert stores(front, ticks.nth(card).click)["devices"] == devices
        expect(ticks.locator(":checked")).to_have_count(devices.count("cuda"))
        front.history()
    assert stores(front, ticks.last.click)["devices"] == "auto"

    settings_file.write_text('{"devices": "1,5"}')
    comfy.request(ROUTE, {})
    expect(panel).to_contain_text("GPU 5 cannot be found, so jobs run on")
    expect(ticks.locator(":checked")).to_have_count(1)
    expect(ticks.nth(1).get_by_role("checkbox")).to_be_checked()
    assert front.contrast(panel) >= READABLE
    answer = stores(front, panel.get_by_role("button", name="Use the ticked cards").click)
    assert (answer["devices"], answer["problems"]) == ("cuda:1", [])


def test_a_setting_that_a_variable_fixes_says_so_and_cannot_be_changed(front, comfy, panel):
    answer = {**comfy.request(ROUTE), "variables": {"all_workflows": "SHARDWEAVE_ALL_WORKFLOWS"}}
    with front.page.route(f"**{ROUTE}", lambda route: route.fulfill(json=answer)):
        comfy.request(ROUTE, {})
        expect(panel).to_contain_text(f"“{SWITCH}” is set by SHARDWEAVE_ALL_WORKFLOWS")
        expect(panel.get_by_role("switch", name=SWITCH)).to_be_disabled()
        expect(panel.get_by_role("checkbox").first).to_be_enabled()


@pytest.mark.thorough
def test_the_page_opens_while_the_cards_are_still_being_found(front):
    waiting = []
    with front.page.route("**/shardweave/devices", lambda route: waiting.append(route)):
        front.load()
        front.open_prompt({"1": {"class_type": "ShardweaveLayout", "inputs": {}}})
        before = front.history()
        waiting[0].continue_()
        expect(front.page.locator(".shardweave-devices > div")).to_have_count(2)
    assert front.history() == before
