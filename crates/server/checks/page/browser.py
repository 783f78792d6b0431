"""Starts a stock browser, headless and with its background networking off."""

import os
import shutil
from typing import Any

from selenium import webdriver

# The browser itself maps this name to loopback. Unlike localhost, it is no secure context over plain HTTP.
INSECURE_HOST = "chat.internal"
PHONE_SIZE = {"width": 360, "height": 640}
DESKTOP_SIZE = {"width": 960, "height": 640}


def program(name: str) -> str:
    """Selenium would download whatever it is not given a path to."""
    path = shutil.which(name)
    assert path, f"{name} is not on the PATH"
    return path


def chromium(is_phone: bool) -> Any:
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-first-run",
        "--no-proxy-server",
        f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        # The rest only save time: no animation, no pages kept for Back, and no process for each page.
        "--force-prefers-reduced-motion",
        "--disable-features=BackForwardCache,SpareRendererForSitePerProcess,ProactivelySwapBrowsingInstance",
        "--process-per-site",
    ]
    # Chromium does not start as root with its sandbox.
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    for flag in flags:
        options.add_argument(flag)
    if is_phone:
        options.add_experimental_option("mobileEmulation", {"deviceMetrics": PHONE_SIZE | {"touch": True}})
    else:
        options.add_argument("--window-size={width},{height}".format(**DESKTOP_SIZE))
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def firefox(is_phone: bool) -> Any:
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    coarse, fine_and_hovers = 1, 6
    # geckodriver turns off updates, telemetry and the like by itself.
    preferences = {
        "network.dns.localDomains": INSECURE_HOST,
        "network.proxy.type": 0,
        "network.trr.mode": 5,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        "dom.push.connection.enabled": False,
        "dom.security.https_first": False,
        "ui.primaryPointerCapabilities": coarse if is_phone else fine_and_hovers,
        # The rest only save time, as in Chromium.
        "ui.prefersReducedMotion": 1,
        "ui.caretBlinkTime": 0,
        "layout.frame_rate": 30,
        "browser.sessionhistory.max_total_viewers": 0,
        "dom.ipc.processPrelaunch.enabled": False,
    }
    for name, value in preferences.items():
        options.set_preference(name, value)
    # A window can't be as narrow as a phone, but BiDi can narrow the viewport in it.
    options.enable_bidi = is_phone
    driver = webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver")))
    if is_phone:
        driver.browsing_context.set_viewport(context=driver.current_window_handle, viewport=PHONE_SIZE)
    else:
        driver.set_window_size(**DESKTOP_SIZE)
    return driver


BROWSERS = {"chromium": chromium, "firefox": firefox}
