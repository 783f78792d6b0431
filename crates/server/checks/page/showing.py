"""How a model's text is shown and copied, and that it can neither run, load anything, nor freeze the page."""

import json

from selenium.webdriver import ActionChains

from .browser import INSECURE_HOST
from .relay import CHAT
from .script import ARITHMETIC, CODE, GREETING, HOSTILE
from .tab import Tab

INSIDE_ANSWER = "return [...document.querySelectorAll('.answer *')]"


def test_markdown_and_maths_are_formatted(tab: Tab) -> None:
    tab.open()
    tab.ask("Markdown")
    shown = {"h2": "Title", "strong": "Bold", "em": "slanted", "p > code": "a<b", "a": "link"}
    shown |= {"ol[start='3'] ul": "Inner", "blockquote": "Quoted", "td.align-right": "2"}
    for selector, text in shown.items():
        tab.expect(f".answer {selector}", text)
    tab.expect_within(".answer", "snake_case_name, main.py")
    tab.expect_within(".answer", "It costs $5 and $10, in $HOME/$USER.")
    tab.expect(".answer math", "x12", "\N{DOUBLE-STRUCK CAPITAL R}", "ab\N{MINUS SIGN}c")
    tab.expect(".answer .tex", r"$\nonsense$")
    assert tab.run("return document.querySelector('.formula mfrac').parentNode.style.borderWidth") == "1px"


def test_the_true_text_can_be_seen_and_copied(tab: Tab) -> None:
    tab.open()
    tab.ask("Arithmetic")
    tab.expect(".answer", r"So 2**3 + 4**2 is 24, see C:\_tmp and __init__, and *stars*.")
    tab.click("Source")
    tab.expect(".answer", ARITHMETIC)
    tab.click("Copy")
    tab.control("Copied")
    assert tab.clipboard() == ARITHMETIC


def test_code_in_a_list_is_copied_exactly_while_it_streams(tab: Tab) -> None:
    tab.open()
    assert tab.run("return isSecureContext")
    copy_streaming_code(tab)


def test_code_is_copied_on_a_page_that_is_no_secure_context(tab: Tab) -> None:
    tab.open(INSECURE_HOST)
    assert tab.run("return !isSecureContext && !navigator.clipboard")
    # The clipboard may have the code from another test.
    tab.ask("Hi")
    tab.click("Copy")
    assert tab.clipboard() == GREETING
    copy_streaming_code(tab)


def copy_streaming_code(tab: Tab) -> None:
    tab.relay.hold_at("name  ")
    tab.send("Code")
    tab.expect("li .hljs-title", "greet")
    # More of the code arrives between the press and the release.
    ActionChains(tab.driver, 0).click_and_hold(
        tab.driver.find_element("css selector", ".code button")
    ).perform()
    tab.relay.hold_at('"stop"')
    tab.expect_within("pre", "return None")
    ActionChains(tab.driver, 0).release().perform()
    tab.expect(".code button", "Copied")
    tab.control("Stop")
    assert tab.clipboard() == CODE


def test_hostile_text_stays_text(tab: Tab) -> None:
    tab.relay.prelude = "import('./markdown/sanitize.js').then((module) => Object.assign(window, module));"
    tab.open()
    tab.ask("Hostile")
    tab.expect_within(".answer", HOSTILE.split("\n\n")[0])
    tags = set(tab.run(f"{INSIDE_ANSWER}.filter((node) => !node.closest('math')).map((n) => n.localName)"))
    assert tags == {"p", "br", "a", "span", "div", "pre", "code", "button"}, tags
    linked = tab.run(f"{INSIDE_ANSWER}.filter((n) => n.hasAttribute('href')).map((n) => [n.href, n.rel])")
    assert linked == [["https://example.invalid/a.png", "noopener noreferrer"]], linked
    attributes = set(tab.run(f"{INSIDE_ANSWER}.flatMap((node) => node.getAttributeNames())"))
    assert not any(name in ("id", "src") or name.startswith("on") for name in attributes), attributes
    assert tab.driver.title == "Hostile · celer"

    # The sanitizer has to hold by itself too, should a library before it let markup through.
    markup = "<p id=send><img src=trap><a href=trap>a</a><math href=trap><mglyph></math><svg/><button>"
    sanitized = "return [...sanitize(arguments[0]).children].map((node) => node.outerHTML)"
    assert tab.run(sanitized, markup) == ["<p><a>a</a><math></math></p>"], tab.run(sanitized, markup)


def receive(tab: Tab, text: str) -> None:
    """Starts a chat whose reply is too long for the scripted checkpoint to spell."""
    event = json.dumps({"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]})
    tab.relay.answer_once(CHAT, 200, f"data: {event}\n\ndata: [DONE]\n\n")
    tab.click("New chat")
    tab.ask("Go")


def test_costly_text_is_shown_plain_and_the_page_goes_on(tab: Tab) -> None:
    tab.open()
    deep_formula = "$" + r"\sqrt{" * 200 + "x" + "}" * 200 + "$"
    for text, selector in [(deep_formula, ".tex"), ("*a* " * 11_000 + "z", ".plain"), ("é" * 9000, ".plain")]:
        receive(tab, text)
        tab.expect(f".answer:has({selector})", text)
    receive(tab, "a" + "&#x301;" * 100)
    assert "\u0301" * 30 in tab.texts(".answer")[-1] and "\u0301" * 31 not in tab.texts(".answer")[-1]

    # A worker that never answers stands for a text that would take a library minutes.
    tab.click("New chat")
    tab.run("window.working = Worker.prototype.postMessage")
    tab.run("Worker.prototype.postMessage = () => {}")
    tab.ask("Arithmetic")
    tab.expect(".answer .plain", ARITHMETIC)
    tab.run("Worker.prototype.postMessage = working")
    tab.ask("Markdown")
    tab.expect(".answer h2", "Title")
