"""What the page says and offers when a reply can't be had, or ends early."""

from .relay import CHAT
from .script import GREETING
from .stage import CRAMPED_CONTEXT
from .tab import Tab

KEY = "open-sesame"


def test_a_missing_key_and_a_wrong_key_are_told_apart(tab: Tab) -> None:
    with tab.serve("--api-key", KEY) as server:
        tab.relay.upstream = server.url
        tab.open()
        tab.expect_within("#notice", "needs an API key")
        tab.configure("API key", "wrong")
        tab.expect_within("#notice", "refused the API key")
        tab.ask("Hi")
        tab.expect_within(".problem", "refused the API key")
        tab.click("Enter the key")
        tab.fill("API key", "clé")
        tab.click("Done")
        tab.expect_within("dialog [role=alert]", "ASCII")
        tab.fill("API key", KEY)
        tab.click("Done")
        tab.click("Retry")
        tab.expect(".answer", GREETING)
        tab.expect("#notice, .problem, .versions")

        # The key lasts as long as the tab, unless the user asks for more.
        tab.reload()
        tab.pick("roomy")
        assert KEY not in tab.run("return JSON.stringify(localStorage)")
        tab.click("Settings")
        tab.click("Remember the key after this tab is closed")
        tab.click("Done")
        with tab.second_tab():
            tab.pick("roomy")


def test_a_server_that_stops_mid_reply_is_named_and_can_be_retried(tab: Tab) -> None:
    restarted = tab.relay.upstream
    with tab.serve() as server:
        tab.relay.upstream = server.url
        tab.open()
        # With a temperature, the server lets a model repeat itself.
        tab.configure("Temperature", "0")
        tab.send("Forever")
        tab.expect_within(".answer", "on and on")
        server.process.kill()
        server.process.wait()
    tab.expect_within(".problem", "connection to the server was lost")
    tab.expect_within(".answer", "on and on")
    tab.click("Retry")
    tab.expect_within(".problem", "can't be reached")
    tab.relay.upstream = restarted
    tab.click("Retry")
    tab.expect_within(".answer", "on and on")
    tab.click("Stop")
    tab.expect(".problem")


def test_a_full_context_offers_to_drop_old_turns_or_start_again(tab: Tab) -> None:
    tab.open()
    tab.pick("cramped")
    tab.configure("Temperature", "0")
    tab.ask("First")
    tab.ask("Forever")
    tab.expect_within(".problem", "context is full")
    tab.ask("Hi")
    tab.expect(".problem button", "Drop old turns", "Start again")
    tab.click("Drop old turns")
    tab.expect_within(".answer", GREETING)
    assert tab.sent() == ["Hi"]
    tab.expect(".user", "First", "Forever", "Hi")
    tab.expect_within(".horizon", "no longer sees")
    tab.ask("Forever again")
    assert tab.sent() == ["Hi", GREETING, "Forever again"]

    tab.ask("Last")
    tab.click("Start again")
    tab.expect(".user")
    assert tab.value("Message") == "Last"
    tab.ask("x" * CRAMPED_CONTEXT)
    tab.expect_within(".problem", "too long for the model")
    tab.ask("Short")
    assert tab.sent() == ["Short"]


def test_a_loop_is_not_called_a_full_context(tab: Tab) -> None:
    tab.open()
    tab.pick("roomy")
    tab.ask("Forever")
    tab.expect_within(".problem", "repeating itself")


def test_a_model_may_be_slow_to_load_or_fail_or_be_gone(tab: Tab) -> None:
    gone = {"id": "no/model", "capabilities": ["completion"], "loaded": False, "max_model_len": None}
    tab.relay.answer_once("/v1/models", 200, {"data": [gone]})
    tab.open()
    tab.pick("no/model")
    tab.relay.hold_at("")
    tab.send("Hi")
    tab.expect(".figures", "Loading no/model…")
    tab.relay.release()
    tab.expect_within(".problem", "no longer has this model")
    tab.pick("roomy")
    for status, body, shown in [
        (503, '{"error": {"message": "no room for <b>it</b>"}}', "no room for <b>it</b>"),
        (502, "<html>Bad Gateway</html>", "status 502"),
    ]:
        tab.relay.answer_once(CHAT, status, body)
        tab.click("Retry")
        tab.expect_within(".problem", shown)
    tab.click("Retry")
    tab.expect(".answer", GREETING)


def test_a_server_with_no_chat_model_says_so(tab: Tab) -> None:
    tab.relay.answer_once("/v1/models", 200, {"data": []})
    tab.open()
    tab.expect_within("#notice", "no model that can chat")
    # By now one has been downloaded.
    tab.ask("Hi")
    tab.expect(".answer", GREETING)
    tab.expect("#notice")
