"""Headless Chromium that can reach nothing but loopback, and a sweep's page in it."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By

from support.shell import eventually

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


class Page:
    """Reads and works a sweep's page as a user does. Each action waits until the page has been drawn again."""

    def __init__(self, driver):
        self.driver = driver

    def open(self, address):
        self.driver.get("about:blank")
        self.driver.get_log("browser")  # What an earlier page has logged would fail `assert_no_errors`.
        self.driver.get(str(address))
        return self

    def open_file(self, file):
        """Returns its text, once its figures are drawn. An error, or a request that its policy blocked, fails."""
        self.open(file.as_uri()).wait_until_drawn()
        self.assert_no_errors()
        assert self.evaluate("performance.getEntriesByType('resource').length") == 0
        return self.text()

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def wait_until_drawn(self):
        eventually(lambda: self.evaluate("document.body.dataset.drawn"), seconds=60)

    def assert_no_errors(self):
        assert [entry for entry in self.driver.get_log("browser") if entry["level"] == "SEVERE"] == []

    def text(self, selector="body"):
        return self.evaluate("document.querySelector(arguments[0]).innerText", selector)

    def texts(self, selector):
        return self.evaluate("[...document.querySelectorAll(arguments[0])].map(found => found.textContent)", selector)

    def find(self, selector):
        """Returns the element, scrolled to where neither the filter bar nor the open trial covers it."""
        found = self.driver.find_element(By.CSS_SELECTOR, selector)
        self.evaluate("arguments[0].scrollIntoView({block: 'center', inline: 'nearest'})", found)
        return found

    def click(self, selector):
        self.find(selector).click()
        self.wait_until_drawn()

    def select(self, selector, value):
        option = "[...arguments[0].options].find(option => option.value === arguments[1])"
        self.evaluate(option, self.find(selector), value).click()
        self.wait_until_drawn()

    def filter(self, text):
        """Pastes the text, since typing it would draw the page for each key."""
        box = self.find("#filter")
        self.evaluate("arguments[0].value = arguments[1], arguments[0].dispatchEvent(new Event('input'))", box, text)
        self.wait_until_drawn()

    def drag(self, selector, start, end):
        """The two points are in pixels from the element's middle."""
        found = self.find(selector)
        actions = ActionChains(self.driver, duration=0).move_to_element_with_offset(found, *start).click_and_hold()
        actions.move_to_element_with_offset(found, *end).release().perform()
        self.wait_until_drawn()

    def column(self, heading):
        """Returns the cells of one column of the table of trials."""
        index = self.texts("#trials th .sort").index(heading)
        return self.texts(f"#trials td:nth-child({index + 1})")

    def numbers(self):
        return [int(cell) for cell in self.column("trial")]

    def traces(self, figure):
        return self.evaluate("document.getElementById(arguments[0]).data", figure)

    def curves(self, panel):
        """Returns the points of each curve in a panel, by the number of its trial."""
        points = {}
        for trace in self.traces(f"curves-{panel}"):
            for number, x, y in zip(trace["customdata"], trace["x"], trace["y"], strict=True):
                if trace["mode"] == "lines" and number is not None:
                    points.setdefault(number, []).append((x, y))
        return points
