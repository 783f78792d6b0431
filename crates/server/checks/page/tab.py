"""What a user can do and see in the page. It waits for conditions, and never for a fixed time."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from selenium.common import exceptions
from selenium.webdriver import ActionChains, Keys
from serving import Server

from .relay import PREFIX, Relay

# Only a failing test waits this long, so it can be generous to a loaded machine.
PATIENCE_SECONDS = 40
POLL_SECONDS = 0.04
NOT_YET = (
    exceptions.StaleElementReferenceException,
    exceptions.ElementClickInterceptedException,
    exceptions.ElementNotInteractableException,
)

VISIBLE = "[...document.querySelectorAll(arguments[0])].filter((node) => node.checkVisibility())"
# The last control that can be used, and that a screen reader would call by this name.
NAMED = f"""const scope = [...document.querySelectorAll("dialog[open]")].at(-1) ?? document;
return {VISIBLE}.findLast((node) => scope.contains(node) && !node.disabled && node.ariaDisabled !== "true"
  && (node.ariaLabel ?? (node.labels?.[0] ?? node).textContent.trim()) === arguments[1])"""


@dataclass
class Tab:
    driver: Any
    relay: Relay
    serve: Callable[..., contextlib.AbstractContextManager[Server]]

    def open(self, host: str = "127.0.0.1") -> None:
        self.driver.get(f"http://{host}:{self.relay.server_port}{PREFIX}/")
        self.wait_for_start()

    def reload(self) -> None:
        assert not self.faults(), self.faults()
        self.driver.refresh()
        self.wait_for_start()

    def wait_for_start(self) -> None:
        started = "return document.querySelector('#send[aria-disabled]') !== null"
        self.wait(lambda: self.run(started), "the page to start")

    @contextlib.contextmanager
    def second_tab(self) -> Iterator[None]:
        """Works in a new tab at the same address, and closes it afterwards."""
        first, address = self.driver.current_window_handle, self.driver.current_url
        self.driver.switch_to.new_window("tab")
        try:
            self.driver.get(address)
            self.wait_for_start()
            yield
        finally:
            self.driver.close()
            self.driver.switch_to.window(first)

    def run(self, script: str, *arguments: Any) -> Any:
        return self.driver.execute_script(script, *arguments)

    def faults(self) -> list[str]:
        own = (f"{PREFIX}/page/", f"{PREFIX}/v1/")
        strays = [path for path in self.relay.paths if path != f"{PREFIX}/" and not path.startswith(own)]
        return [*self.run("return faults"), *strays]

    def wait(self, condition: Callable[[], Any], what: str) -> Any:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(*NOT_YET):
                if result := condition():
                    return result
            time.sleep(POLL_SECONDS)
        shown = self.run("return document.body.innerText.slice(-2000) + window.faults")
        raise AssertionError(f"waited in vain for {what}. The page shows:\n{shown}")

    def texts(self, selector: str) -> list[str]:
        return list(self.run(f"return {VISIBLE}.map((node) => node.textContent.trim())", selector))

    def expect(self, selector: str, *texts: str) -> None:
        """Waits until the visible nodes that match have exactly these texts. With none, none may match."""
        self.wait(lambda: self.texts(selector) == list(texts), f"{selector} to be {texts}")

    def expect_within(self, selector: str, part: str) -> None:
        self.wait(lambda: part in "".join(self.texts(selector)[-1:]), f"the last {selector} to hold {part!r}")

    def control(self, name: str) -> Any:
        return self.wait(lambda: self.run(NAMED, "button, a, summary, input, textarea", name), repr(name))

    def click(self, name: str) -> None:
        self.wait(lambda: self.control(name).click() is None, f"a click on {name!r}")

    def value(self, name: str) -> str:
        return str(self.control(name).get_property("value"))

    def fill(self, name: str, text: str) -> None:
        """Replaces a field's text in one edit, which is much quicker than a key for each letter."""
        edit = "const [field, text] = arguments; field.focus(); field.select();"
        self.run(
            f"{edit} document.execCommand(text ? 'insertText' : 'delete', false, text)",
            self.control(name),
            text,
        )

    def press(self, key: str, modifier: str | None = None) -> None:
        if modifier is None:
            ActionChains(self.driver, 0).send_keys(key).perform()
        else:
            ActionChains(self.driver, 0).key_down(modifier).send_keys(key).key_up(modifier).perform()

    def configure(self, name: str, text: str) -> None:
        self.click("Settings")
        self.fill(name, text)
        self.click("Done")

    def pick(self, model: str) -> None:
        option = "return [...document.querySelectorAll('option')].find((o) => o.value.endsWith(arguments[0]))"
        self.wait(lambda: self.run(option, model), f"the model {model}").click()

    def send(self, text: str) -> None:
        self.fill("Message", text)
        self.click("Send")
        self.expect_within(".user", text)

    def ask(self, text: str) -> None:
        """Sends a message, and waits until its reply has ended and is drawn."""
        self.send(text)
        self.settle()

    def settle(self) -> None:
        self.expect("#stop, [aria-busy=true]")

    def sent(self) -> list[Any]:
        """The contents of the messages in the latest request."""
        return [message["content"] for message in self.relay.chats[-1]["messages"]]

    def clipboard(self) -> str:
        """Pastes into the message box, since only a secure context may read the clipboard."""
        self.fill("Message", "")
        self.press("v", Keys.CONTROL)
        return str(self.wait(lambda: self.value("Message"), "the paste"))

    def stored(self, store: str) -> list[Any]:
        return list(self.in_database(store, "store.getAll()"))

    def in_database(self, store: str, request: str) -> Any:
        return self.run(f"""return new Promise((resolve) => {{
          indexedDB.open("celer:{PREFIX}/").onsuccess = ({{ target }}) => {{
            const store = target.result.transaction("{store}", "readwrite").objectStore("{store}");
            const request = {request};
            store.transaction.oncomplete = () => resolve(request.result);
          }};
        }})""")

    def wait_until_stored(self, *endings: str) -> None:
        """Waits until the exchanges in the database are those that ended so."""

        def stored_endings() -> list[str]:
            return sorted(
                exchange["ending"] for chat in self.stored("chats") for exchange in chat["exchanges"]
            )

        self.wait(lambda: stored_endings() == sorted(endings), f"{endings} to be stored")

    def distance_from_end(self) -> float:
        return float(self.run("return scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight"))
