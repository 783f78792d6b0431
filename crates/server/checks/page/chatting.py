"""Sending, stopping, editing and regenerating, and choosing a model."""

import base64

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from .script import CONCLUSION, GREETING, THOUGHT
from .stage import ORACLE, SEEING
from .tab import Tab

PICTURE = ORACLE / "vision/pictures/wide.png"
# WebDriver has no way to paste or drop a file, so the page is sent the browser's own events.
HAND_OVER = """const [kind, data] = arguments;
const transfer = new DataTransfer();
transfer.items.add(new File([Uint8Array.fromBase64(data)], kind, { type: "image/png" }));
const property = kind === "paste" ? "clipboardData" : "dataTransfer";
document.dispatchEvent(Object.assign(new Event(kind), { [property]: transfer }));"""


def test_enter_sends_except_with_shift_or_in_an_input_method(tab: Tab) -> None:
    tab.open()
    tab.fill("Message", "One")
    tab.press(Keys.ENTER, Keys.SHIFT)
    for composing in [{"isComposing": True}, {"keyCode": 229}]:
        key = "arguments[0].dispatchEvent(new KeyboardEvent('keydown', { key: 'Enter', ...arguments[1] }))"
        tab.run(key, tab.control("Message"), composing)
    tab.press("<u>two</u>" + Keys.ENTER)
    tab.expect(".answer", GREETING)
    tab.expect(".user", "One\n<u>two</u>")
    tab.expect_within(".figures", "token")
    tab.ask("Next")
    assert tab.sent() == ["One\n<u>two</u>", GREETING, "Next"]


def test_a_double_click_sends_once_and_stop_stops(tab: Tab) -> None:
    tab.open()
    tab.relay.hold_at("Line 20")
    tab.fill("Message", "Count")
    # The page has time to change between the clicks, as it has under a hand.
    ActionChains(tab.driver, 0).click(tab.control("Send")).pause(0.1).click().perform()
    tab.expect_within(".answer", "Line 15")
    tab.expect_within(".figures", "tok/s")
    assert len(tab.relay.chats) == 1
    tab.click("Stop")
    tab.expect_within(".figures", "stopped")
    tab.click("Regenerate")
    tab.expect_within(".answer", "Line 15")
    tab.control("Stop")
    tab.press(Keys.ESCAPE)
    tab.expect_within(".figures", "stopped")


def test_a_temperature_is_read_as_meant_or_refused(tab: Tab) -> None:
    tab.open()
    tab.configure("Temperature", "0,7")
    tab.click("Settings")
    for wrong in ["1,000.5", "-1", "warm", "70"]:
        tab.fill("Temperature", wrong)
        tab.click("Done")
        tab.expect_within("dialog [role=alert]", "must be a number")
    tab.press(Keys.ESCAPE)
    tab.ask("Hi")
    assert tab.relay.chats[-1]["temperature"] == 0.7
    tab.configure("Temperature", "")
    tab.ask("Again")
    assert tab.relay.chats[-1]["temperature"] is None


def test_editing_and_regenerating_keep_the_earlier_versions(tab: Tab) -> None:
    tab.open()
    tab.ask("Thnik")
    tab.ask("More")
    tab.click("Regenerate")
    tab.expect(".place", "2 / 2")
    tab.settle()
    assert len(tab.relay.chats) == 3 and tab.sent() == ["Thnik", GREETING, "More"]

    tab.driver.find_element("css selector", ".edit").click()
    assert tab.value("Your new wording") == "Thnik"
    tab.fill("Your new wording", "Think")
    tab.press(Keys.ENTER)
    tab.expect(".answer", CONCLUSION)
    assert tab.sent() == ["Think"]
    tab.click("Previous version")
    tab.expect(".user", "Thnik", "More")
    tab.expect(".place", "1 / 2", "2 / 2")


def test_reasoning_is_shown_apart_and_sent_back(tab: Tab) -> None:
    tab.open()
    tab.relay.hold_at("two.")
    tab.send("Think")
    tab.expect("summary", "Reasoning")
    tab.expect(".reasoning")
    tab.click("Reasoning")
    tab.expect(".reasoning", THOUGHT.replace("**", ""))
    tab.relay.release()
    tab.expect(".answer", CONCLUSION)
    tab.expect(".reasoning strong", "care")
    tab.ask("Why?")
    reply = tab.relay.chats[-1]["messages"][1]
    assert (reply["reasoning_content"].strip(), reply["content"]) == (THOUGHT, CONCLUSION)


def test_the_page_follows_a_reply_until_the_user_scrolls_up(tab: Tab) -> None:
    tab.open()
    tab.relay.hold_at("Line 40")
    tab.send("Count")
    tab.expect_within(".answer", "Line 35")
    for line in "abcd":
        tab.press(line)
        tab.press(Keys.ENTER, Keys.SHIFT)
    tab.relay.hold_at("Line 70")
    tab.expect_within(".answer", "Line 65")
    tab.wait(lambda: tab.distance_from_end() < 2, "the page to follow")

    over_the_chat = ScrollOrigin.from_viewport(600, 200)
    ActionChains(tab.driver, 0).scroll_from_origin(over_the_chat, 0, -300).perform()
    tab.control("Go to the end")
    tab.relay.release()
    tab.expect_within(".answer", "Line 100")
    tab.settle()
    assert tab.distance_from_end() > 1000
    tab.click("Go to the end")
    tab.wait(lambda: tab.distance_from_end() < 2, "the end")
    assert tab.value("Message") == "a\nb\nc\nd\n"


def test_a_reply_goes_on_while_another_chat_is_open(tab: Tab) -> None:
    tab.open()
    tab.relay.hold_at("Line 20")
    tab.send("Count")
    tab.click("New chat")
    tab.ask("Hi")
    tab.expect(".answer", GREETING)
    tab.relay.release()
    tab.click("Count")
    tab.expect_within(".answer", "Line 100")


def test_the_chosen_chat_model_answers_and_is_remembered(tab: Tab) -> None:
    tab.open()
    tab.pick("cramped")
    offered = tab.run("return [...model.options].map((option) => option.value.split('/').at(-1))")
    assert sorted(offered) == ["cramped", SEEING.name, "roomy"], offered
    tab.ask("Hi")
    assert tab.relay.chats[-1]["model"].endswith("cramped")
    tab.click("New chat")
    tab.pick("roomy")
    tab.ask("Other")
    assert tab.relay.chats[-1]["model"].endswith("roomy")
    tab.click("Hi")
    tab.wait(lambda: tab.run("return model.value").endswith("cramped"), "the chat's own model")


def test_pictures_go_to_a_model_that_sees(tab: Tab) -> None:
    data = base64.b64encode(PICTURE.read_bytes()).decode()
    tab.open()
    tab.pick("roomy")
    tab.run(HAND_OVER, "paste", data)
    tab.expect("#notice", "This model reads only text.")
    tab.pick(SEEING.name)
    tab.control("Add a picture")
    for kind in ["paste", "drop"]:
        tab.run(HAND_OVER, kind, data)
    tab.driver.find_element("id", "files").send_keys(str(PICTURE))
    tab.control("Remove paste")
    tab.control("Remove wide.png")
    tab.click("Remove drop")
    tab.reload()
    tab.control("Remove wide.png")

    tab.send("What are these?")
    tab.expect_within(".figures", "token")
    # The model's weights are random, so its reply may be long.
    tab.press(Keys.ESCAPE)
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    assert tab.sent() == [[picture, picture, {"type": "text", "text": "What are these?"}]]
    tab.wait(lambda: tab.stored("chats"), "the chat to be stored")
    tab.reload()
    widths = "return [...document.querySelectorAll('.user img')].map((image) => image.naturalWidth)"
    tab.wait(lambda: tab.run(widths) == [90, 90], "the pictures")
    tab.click("Delete “What are these?”")
    tab.click("Delete")
    tab.wait(lambda: not tab.stored("pictures"), "the pictures to be deleted")
