"""Back and Forward lead to the page as it was."""

import pytest

import reports

SHOWS = """
    document.querySelector("#switch :checked").parentElement.innerText.trim() === "{0}"
    && document.querySelector("#rows .title").innerText.startsWith("{0}")
    && document.querySelector("#checks tbody tr:not([hidden])").innerText.trim().startsWith("{0}")
"""


def test_after_back_and_forward_the_switch_and_the_page_agree(page):
    page.visit(reports.two_methods())
    page.run("addEventListener('unload', () => {})")  # The browser must load the page again, and not keep it whole.
    page.click("#switch label", "read")
    page.click("#search")
    page.press("sort")
    page.driver.back()
    page.driver.forward()
    page.wait_until("window.isDrawn")
    page.wait_until(f"({SHOWS.format('read')})")
    assert bool(page.find("#search").get_property("value")) == bool(page.text("#found"))


@pytest.mark.parametrize("in_a_frame", [False, True])
def test_back_returns_from_each_jump(page, in_a_frame):
    report = reports.two_methods()
    page.open(report, 768) if in_a_frame else page.visit(report)
    page.click("#switch label", "read")
    page.click("nav a", "Bytes")
    link = page.shown("#sizes .link")[0]
    start = page.run("arguments[0].scrollIntoView({block: 'center'}); return scrollY", link)
    link.click()
    assert page.run("return scrollY") > start and page.text(":focus .title") == "embedding"
    page.click("#switch label", "see")

    page.run("history.back()")
    page.wait_until(f"Math.abs(scrollY - {start}) < 2 && ({SHOWS.format('read')})")
    assert page.run("return document.activeElement") == link
    page.run("history.back()")
    page.wait_until("document.activeElement.innerText === 'Bytes'")
    page.run("history.go(2)")
    page.wait_until(f"({SHOWS.format('see')})")
