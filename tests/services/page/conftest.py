import pytest

from support import browser


@pytest.fixture(scope="session")
def driver():
    if not browser.is_installed():
        pytest.skip("needs chromium and chromedriver")
    with browser.chromium() as driver:
        yield driver


@pytest.fixture
def page(driver):
    yield browser.Page(driver)
    driver.get("about:blank")  # A live page would go on asking for a port that another test may get.
