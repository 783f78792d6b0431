"""Uses the chat page in Chromium. Needs the playwright package."""

import base64
import json
import shutil
from pathlib import Path
from typing import Any

from playwright.sync_api import expect, sync_playwright
from serving import arguments, serve

KEY = "check"
CHAT = "**/v1/chat/completions"
QUESTION = "Write a Python function that checks whether a word is a palindrome."
PICTURE = Path(__file__).parents[3] / "testdata/oracle/vision/pictures/wide.png"
# Playwright has no way to paste or drop a file, so the page is sent the browser's own events.
HAND_OVER = """([kind, data]) => {
  const transfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
  transfer.items.add(new File([bytes], kind, { type: "image/png" }));
  const paste = new ClipboardEvent("paste", { clipboardData: transfer });
  document.dispatchEvent(kind === "paste" ? paste : new DragEvent("drop", { dataTransfer: transfer }));
}"""
MARKDOWN = """# Title
**Bold**, *slanted*, `a<b`, snake_case_name, 2 * 3 * 4 and a [link](https://example.com/a).

3. One
   - Inner
4. Two

> Quoted

| A | B |
|---|---|
| 1 | 2 |

```html
<b>code</b>
```
<img src=x onerror="document.title='run'"><script>document.title='run'</script>
[trap](javascript:document.title='run') ![picture](https://example.com/a.png)"""


def send(page: Any, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def configure(page: Any, label: str, value: str) -> None:
    page.get_by_role("button", name="Settings").click()
    page.get_by_label(label).fill(value)
    page.get_by_role("button", name="Done").click()


def asks_for_the_key(page: Any) -> None:
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("API key")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    configure(page, "API key", KEY)
    expect(page.locator("#model")).not_to_be_empty()
    expect(page.get_by_role("alert")).to_be_hidden()


def streams_a_reply(page: Any) -> None:
    send(page, QUESTION)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    expect(page.get_by_role("button", name="Send")).to_be_visible(timeout=300_000)
    expect(page.locator(".answer")).to_contain_text("palindrome")
    expect(page.locator(".figures")).to_contain_text("tok/s")


def stops_a_reply(page: Any) -> None:
    with page.expect_request(CHAT) as sent:
        send(page, "Now write a very long story about a river.")
    assert [turn["role"] for turn in sent.value.post_data_json["messages"]] == ["user", "assistant", "user"]
    expect(page.locator(".answer").last).not_to_be_empty(timeout=60_000)
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures").last).to_contain_text("stopped")


def takes_pictures_if_the_model_sees(page: Any) -> None:
    data = base64.b64encode(PICTURE.read_bytes()).decode()
    page.get_by_role("button", name="New chat").click()
    page.evaluate(HAND_OVER, ["paste", data])
    if not page.get_by_role("button", name="Add a picture").is_visible():
        expect(page.get_by_role("alert")).to_have_text("This model reads only text.")
        return
    page.evaluate(HAND_OVER, ["drop", data])
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add a picture").click()
    chooser.value.set_files(PICTURE)
    expect(page.locator("#attachments img")).to_have_count(3)
    page.get_by_title("Remove drop").click()
    with page.expect_request(CHAT) as sent:
        send(page, "What are these?")
    parts = sent.value.post_data_json["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["image_url", "image_url", "text"]
    expect(page.locator(".figures")).to_contain_text("tok/s", timeout=300_000)
    assert page.locator(".user img").evaluate_all("all => all.map((each) => each.naturalWidth)") == [90, 90]
    expect(page.locator("#attachments img")).to_have_count(0)


def shows_markdown_and_never_html(page: Any) -> None:
    # No model says this on demand, so the browser is handed the stream.
    deltas = [{"reasoning_content": "<i>Hmm</i>"}, *({"content": letter} for letter in MARKDOWN)]
    events = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route(CHAT, lambda route: route.fulfill(body=f": keep-alive\n\n{events}data: [DONE]\n\n"))
    page.get_by_role("button", name="New chat").click()
    send(page, "<u>Show off</u>")
    expect(page.locator(".user")).to_have_text("<u>Show off</u>")
    shown = {"h2": "Title", "strong": "Bold", "em": "slanted", "p > code": "a<b", "ol[start='3'] ul": "Inner"}
    for selector, text in (shown | {"blockquote": "Quoted", "td + td": "2", "pre": "<b>code</b>"}).items():
        expect(page.locator(f".answer {selector}")).to_have_text(text)
    expect(page.locator(".answer a")).to_have_text(["link", "picture"])
    expect(page.locator(".answer")).to_contain_text("<img src=x")
    expect(page.locator("#turns :is(img, script, b, i, u)")).to_have_count(0)
    expect(page.locator(".reasoning")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("<i>Hmm</i>")).to_be_visible()
    assert page.title() == "celer"


def fits_a_phone(page: Any) -> None:
    page.set_viewport_size({"width": 340, "height": 600})
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def photograph(page: Any, path: str) -> None:
    hidden = page.locator("main").evaluate("main => main.scrollHeight - main.clientHeight")
    page.set_viewport_size(page.viewport_size | {"height": page.viewport_size["height"] + hidden})
    page.screenshot(path=path)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--browser", default=shutil.which("chromium"))
    parser.add_argument("--screenshot", help="where to save a picture of the first reply")
    args = parser.parse_args()
    with serve(args, "--api-key", KEY, "-n", "400") as server, sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=args.browser, args=[offline, "--no-proxy-server"]
        )
        page = browser.new_page(viewport={"width": 860, "height": 400})
        faults: list[Any] = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda sent: None if sent.url.startswith(server.url) else faults.append(sent.url))
        page.goto(server.url)
        for check in (
            asks_for_the_key,
            streams_a_reply,
            stops_a_reply,
            takes_pictures_if_the_model_sees,
            shows_markdown_and_never_html,
            fits_a_phone,
        ):
            check(page)
            assert not faults, faults
            print("passed:", check.__name__.replace("_", " "))
            if check is streams_a_reply and args.screenshot:
                photograph(page, args.screenshot)
        browser.close()


if __name__ == "__main__":
    main()
