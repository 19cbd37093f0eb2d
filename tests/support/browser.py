"""Headless Chromium that can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_FLAGS = (
    "headless=new disable-gpu disable-quic no-first-run disable-background-networking disable-component-update "
    "disable-sync disable-dev-shm-usage no-proxy-server hide-scrollbars window-size=1000,1000"
)


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    resolver = "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in (*_FLAGS.split(), resolver, *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def show_report(driver, file):
    """Returns its text, once its figures are drawn. An error, or a request that its policy blocked, fails."""
    driver.get(file.as_uri())
    WebDriverWait(driver, 60).until(lambda _: driver.execute_script("return document.body.dataset.drawn"))
    assert [entry for entry in driver.get_log("browser") if entry["level"] == "SEVERE"] == []
    assert driver.execute_script("return performance.getEntriesByType('resource').length") == 0
    return driver.execute_script("return document.body.innerText")
