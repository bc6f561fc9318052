"""Headless Chromium and Firefox, each with the page in a frame. The frame sets the width and the theme in both."""

import os
from html import escape

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from browsers import BROWSERS

# This is put first in the page, to note each error of its script and each attempt to load something.
WATCHER = """<script>window.trouble = [];
addEventListener("error", event => trouble.push(event.message));
addEventListener("securitypolicyviolation", event => trouble.push(event.blockedURI));
addEventListener("load", () => requestAnimationFrame(() => window.isDrawn = true));</script>"""


def _watch(report):
    return report.to_html().replace("<title>", f"{WATCHER}<title>", 1)


class Page:
    def __init__(self, driver, folder):
        self.driver, self._folder = driver, folder

    def open(self, report, width=1200, theme="light"):
        style = f"width: {width}px; height: 800px; border: 0; color-scheme: {theme}"
        self.show(f'<iframe style="{style}" srcdoc="{escape(_watch(report))}"></iframe>')
        self.driver.execute_async_script(
            "const wait = () => window.isDrawn ? arguments[0]() : setTimeout(wait, 10); wait();"
        )
        return self

    def visit(self, report):
        """Open the saved page by itself, with the history that a window has, after another page."""
        self.show("<iframe></iframe>")
        (path := self._folder / "report.html").write_text(_watch(report), "utf-8")
        self.driver.get(path.as_uri())
        return self

    def wait_until(self, script):
        WebDriverWait(self.driver, 20, poll_frequency=0.02).until(lambda _: self.run(f"return {script}"), script)

    def show(self, frame):
        (path := self._folder / "page.html").write_text(
            f'<meta charset="utf-8"><body style="margin: 0">{frame}', "utf-8"
        )
        self.driver.get(path.as_uri())
        self.driver.switch_to.frame(0)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def shown(self, selector):
        """Return the elements that can be seen."""
        script = "return [...document.querySelectorAll(arguments[0])].filter(one => one.checkVisibility())"
        return self.run(script, selector)

    def text(self, selector):
        return self.run("return document.querySelector(arguments[0]).innerText", selector)

    def click(self, selector, text=""):
        """Click the first such element that has this text."""
        target = next(one for one in self.shown(selector) if text in self.run("return arguments[0].innerText", one))
        self.run("arguments[0].scrollIntoView({block: 'center'})", target)
        target.click()

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def rows(self, section, caption=None):
        """Return the rows that a table shows, each as its cells' texts by their columns."""
        script = """
            const tables = [...document.querySelectorAll(`${arguments[0]} table`)];
            const table = tables.find(one => !arguments[1] || one.ariaLabel === arguments[1]);
            return [...table.tBodies[0].rows].filter(row => row.checkVisibility()).map(row => Object.fromEntries(
                [...row.cells].map(cell => [cell.dataset.label, [...cell.firstChild.childNodes].map(
                    part => part.textContent).filter(Boolean).join(" ")])));
        """
        return self.run(script, section, caption)


@pytest.fixture(scope="session", params=BROWSERS)
def browser(request):
    try:
        driver = BROWSERS[request.param]()
    except FileNotFoundError as missing:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(missing))
    with driver:
        driver.set_window_size(1300, 1000)
        yield driver


@pytest.fixture
def page(browser, tmp_path):
    yield (page := Page(browser, tmp_path))
    assert page.run("return window.trouble ?? []") == []
