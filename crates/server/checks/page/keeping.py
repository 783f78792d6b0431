"""What the browser keeps, also when its storage is full, blocked, damaged or shared with another tab."""

from .relay import PREFIX
from .script import GREETING
from .tab import Tab

BLOCK_STORAGE = """for (const name of ["localStorage", "sessionStorage", "indexedDB"])
  Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });"""
FILL_STORAGE = """window.put = IDBObjectStore.prototype.put;
IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };"""
# As when a tab is asleep, or two tabs save at the same moment.
MISS_OTHER_TABS = "BroadcastChannel.prototype.postMessage = () => {};"


def test_settings_chats_and_the_draft_are_kept_until_they_are_deleted(tab: Tab) -> None:
    tab.open()
    tab.configure("System prompt", "Be brief.")
    tab.ask("First")
    tab.wait_until_stored("done")
    tab.fill("Message", "A draft")
    tab.reload()
    tab.expect(".answer", GREETING)
    tab.click("New chat")
    tab.expect(".user")
    assert tab.value("Message") == "A draft"
    tab.ask("Second")
    assert tab.sent() == ["Be brief.", "Second"]
    tab.expect("nav a", "Second", "First")

    tab.click("Delete “First”")
    tab.click("Cancel")
    tab.click("Delete “Second”")
    tab.click("Delete")
    tab.expect("nav a", "First")
    tab.expect(".user")
    tab.wait_until_stored("done")

    tab.fill("Message", "A secret")
    tab.click("Settings")
    tab.click("Delete everything")
    tab.click("Delete")
    tab.wait_until_stored()
    tab.reload()
    tab.expect("nav a")
    assert tab.value("Message") == ""
    tab.ask("Third")
    assert tab.sent() == ["Third"]


def test_a_reload_keeps_as_much_of_a_reply_as_has_come(tab: Tab) -> None:
    tab.open()
    tab.relay.hold_at("Line 20")
    tab.send("Count")
    tab.wait(lambda: "Line 15" in str(tab.stored("chats")), "the reply so far to be stored")
    tab.reload()
    tab.expect_within(".answer", "Line 15")
    tab.relay.release()
    tab.click("Retry")
    tab.expect_within(".answer", "Line 100")


def test_a_second_tab_shares_the_chats(tab: Tab) -> None:
    tab.open()
    tab.ask("First")
    tab.wait_until_stored("done")
    tab.fill("Message", "My draft")
    with tab.second_tab():
        tab.ask("From the other tab")
        tab.wait_until_stored("done", "done")
    tab.expect(".user", "First", "From the other tab")
    tab.reload()
    assert tab.value("Message") == "My draft"


def test_two_tabs_that_continue_one_chat_both_keep_their_turns(tab: Tab) -> None:
    tab.relay.prelude = MISS_OTHER_TABS
    tab.open()
    tab.ask("First")
    tab.wait_until_stored("done")
    with tab.second_tab():
        tab.ask("There")
        tab.wait_until_stored("done", "done")
    tab.ask("Here")
    tab.wait_until_stored(*["done"] * 4)
    tab.reload()
    tab.expect(".user", "First", "Here")
    tab.click("First")
    tab.expect(".user", "First", "There")


def test_the_page_works_and_warns_when_storage_is_blocked(tab: Tab) -> None:
    tab.relay.prelude = BLOCK_STORAGE
    tab.open()
    tab.configure("System prompt", "Be brief.")
    tab.ask("First")
    assert tab.sent() == ["Be brief.", "First"]
    tab.expect_within("#notice", "storage is blocked")
    tab.click("New chat")
    tab.click("First")
    tab.expect(".answer", GREETING)


def test_a_chat_is_saved_once_a_full_storage_has_room(tab: Tab) -> None:
    tab.open()
    tab.ask("Old")
    tab.wait_until_stored("done")
    tab.run(FILL_STORAGE)
    tab.click("New chat")
    tab.ask("New")
    tab.expect_within("#notice", "storage is full")
    tab.run("IDBObjectStore.prototype.put = put")
    tab.click("Delete “Old”")
    tab.click("Delete")
    tab.expect("#notice")
    tab.reload()
    tab.expect("nav a", "New")


def test_damaged_data_is_left_alone_and_costs_no_other_chat(tab: Tab) -> None:
    tab.open()
    tab.ask("Whole")
    tab.wait_until_stored("done")
    tab.in_database("chats", "store.put({ id: 'newer', format: 2 })")
    torn = "{ id: 'torn', format: 1, revision: 1, updated: 1, leaf: 'a', exchanges: [null] }"
    tab.in_database("chats", f"store.put({torn})")
    tab.run(f"localStorage['celer:{PREFIX}/:settings'] = '{{'; sessionStorage['celer:{PREFIX}/:draft'] = '7'")
    tab.reload()
    tab.expect("nav a", "Whole")
    tab.expect_within("nav p", "can't read: 2")
    tab.ask("More")
    assert tab.sent() == ["Whole", GREETING, "More"]
    assert len(tab.stored("chats")) == 3
