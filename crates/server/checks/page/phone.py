"""The page on a narrow touch screen."""

from selenium.webdriver import Keys

from .browser import PHONE_SIZE
from .tab import Tab

# A checkbox is pressed by its label.
TOO_SMALL = """const controls =
  "button, select, summary, textarea, nav a, input:not([type=checkbox]), .check";
return [...document.querySelectorAll(controls)]
  .filter((node) => node.checkVisibility())
  .map((node) => [node.outerHTML, node.getBoundingClientRect()])
  .filter(([, box]) => Math.min(box.width, box.height) < 43.99 || box.right > innerWidth)"""


def assert_fits(tab: Tab) -> None:
    assert tab.run("return document.documentElement.scrollWidth") == PHONE_SIZE["width"]
    assert tab.run("return scroller.scrollWidth <= scroller.clientWidth")
    assert not tab.run(TOO_SMALL), tab.run(TOO_SMALL)


def test_enter_breaks_the_line_and_everything_fits_a_finger(tab: Tab) -> None:
    tab.open()
    tab.fill("Message", "Think")
    tab.press(f"{Keys.ENTER}twice")
    assert tab.value("Message") == "Think\ntwice"
    tab.click("Send")
    tab.expect(".user", "Think\ntwice")
    tab.ask("Markdown " + "w" * 60)
    tab.ask("Code")
    tab.relay.hold_at('"stop"')
    tab.click("Regenerate")
    tab.expect(".place", "2 / 2")
    tab.expect_within(".answer", "last step")
    assert_fits(tab)
    tab.relay.release()
    tab.click("Edit")
    assert_fits(tab)
    tab.click("Settings")
    assert_fits(tab)
    tab.click("Done")

    tab.click("New chat")
    tab.click("Chats")
    assert_fits(tab)
    tab.click("Think\ntwice")
    tab.expect("nav")
    tab.expect_within(".user", "Code")
