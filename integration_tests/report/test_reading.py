"""Everyone can read the page: in a narrow window, in either theme, and with the keyboard. Its graph can be searched."""

import pytest
from selenium.webdriver import Keys

import reports

OPEN_EVERYTHING = """
    document.querySelectorAll("details").forEach(one => one.open = true);
    document.querySelectorAll(".more:not([hidden]), #open").forEach(one => one.click());
    [...document.querySelectorAll(".row.op")].at(-1).click();
    Object.assign(document.querySelector("#search"), {value: "e"}).dispatchEvent(new Event("input"));
    document.querySelector("#open").click();
"""
# This lists each piece of text that reaches past the window or its own box, and each box that scrolls.
FIND_CLIPPED = """
    const width = document.documentElement.clientWidth, found = [];
    for (const one of document.querySelectorAll("body *:not(script, svg, path, input)")) {
        if (!one.checkVisibility()) continue;
        const box = one.getBoundingClientRect(), style = getComputedStyle(one);
        const spills = style.display !== "inline" && one.scrollWidth > one.clientWidth + 1;
        const scrolls = style.overflowY !== "visible" && one.scrollHeight > one.clientHeight + 1;
        if (box.left < 0 || box.right > width + 0.5 || spills || scrolls) found.push(one.outerHTML.slice(0, 120));
    }
    return found;
"""
# This lists each word of the graph and the tables that does not stand on one line.
FIND_BROKEN_WORDS = """
    const found = [], range = document.createRange();
    for (const one of document.querySelectorAll(".row > span, td")) {
        const walker = document.createTreeWalker(one, NodeFilter.SHOW_TEXT);
        for (let text; text = walker.nextNode();) {
            for (const word of text.data.matchAll(/[\\w.:]+/g)) {
                range.setStart(text, word.index);
                range.setEnd(text, word.index + word[0].length);
                const parts = [...range.getClientRects()].filter(box => box.width > 1);
                if (new Set(parts.map(box => box.top)).size > 1) found.push(word[0]);
            }
        }
    }
    return found;
"""
# This returns the lowest contrast of any text with what is behind it, by the formula of WCAG, and the page's lightness.
MEASURE_CONTRAST = """
    const channels = colour => colour.match(/[\\d.]+/g).map(Number);
    const linear = value => (value /= 255) <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
    const weights = [0.2126, 0.7152, 0.0722];
    const luminance = colour => weights.reduce((sum, weight, n) => sum + weight * linear(channels(colour)[n]), 0);
    const behind = one => {
        const colour = getComputedStyle(one).backgroundColor;
        return channels(colour)[3] === 0 ? behind(one.parentElement) : colour;
    };
    let lowest = [21, ""];
    for (const one of document.querySelectorAll("body *:not(script)")) {
        const hasText = [...one.childNodes].some(part => part.nodeType === Node.TEXT_NODE && part.data.trim());
        if (!hasText || !one.checkVisibility()) continue;
        const [dark, light] = [getComputedStyle(one).color, behind(one)].map(luminance).sort((a, b) => a - b);
        if ((light + 0.05) / (dark + 0.05) < lowest[0]) lowest = [(light + 0.05) / (dark + 0.05), one.outerHTML];
    }
    return [...lowest, luminance(behind(document.body))];
"""


@pytest.mark.parametrize(("width", "theme"), [(390, "dark"), (1200, "light")])
@pytest.mark.parametrize("name", ["cnn", "encoder", "two_methods", "demoted", "unverified", "evaluated"])
def test_nothing_is_clipped_or_faint(page, name, width, theme):
    page.open(getattr(reports, name)(), width, theme).run(OPEN_EVERYTHING)
    assert page.run("return innerWidth") == width and page.run(FIND_CLIPPED) == []
    contrast, faintest, lightness = page.run(MEASURE_CONTRAST)
    assert contrast >= 4.5, faintest
    assert (lightness > 0.5) == (theme == "light")


@pytest.mark.parametrize(
    ("name", "width"),
    [("two_methods", 768), ("simulated", 768), ("encoder", 761), ("encoder", 850), ("two_methods", 1001)],
)
def test_on_a_tablet_no_word_is_broken(page, name, width):
    page.open(getattr(reports, name)(), width).run(OPEN_EVERYTHING)
    assert page.run(FIND_BROKEN_WORDS) == [] and page.run(FIND_CLIPPED) == []


def test_the_tasks_measure_comes_first_and_its_pictures_load(page):
    page.open(reports.evaluated())
    assert page.text("#verdict .lead").startswith("On 12 samples, top-1 is ")
    assert [row["Measure"] for row in page.rows("#evaluation")] == ["top-1", "top-5"]
    assert page.run("return [...document.images].map(one => one.naturalWidth > 0)") == [True, True]


def test_the_keyboard_moves_between_rows_and_keeps_its_place(page):
    page.open(reports.encoder()).click("#close")
    focused = lambda: (page.text(":focus .title"), page.find(":focus").get_attribute("aria-expanded"))
    page.press(Keys.TAB)
    assert focused() == ("forward", "false")
    page.press(Keys.ENTER)
    assert focused() == ("forward", "true")
    page.press(Keys.DOWN, Keys.DOWN, Keys.RIGHT)
    assert focused() == ("blocks", "true")
    page.press(Keys.END, Keys.UP, Keys.SPACE)
    assert focused() == ("8", "true")
    page.press(Keys.RIGHT, Keys.LEFT, Keys.LEFT)
    assert focused() == ("8", "false")
    page.press(Keys.HOME)
    assert focused() == ("forward", "true")
    assert len(page.shown(".row[tabindex='0']")) == 1 and not page.shown(".row:not([aria-expanded])")


def test_the_graph_shows_shapes_dtypes_and_precision_and_leads_from_an_op_to_what_it_reads(page):
    page.open(reports.encoder()).click("#layers .link", reports.PLANTED_LAYER)
    assert (page.text(":focus .result"), page.text(":focus .precision")) == ("float32[1, 24, 64]", "int8-dynamic")
    assert "constant int8[64, 32]" in page.text(":focus .facts") and page.find("path.lit").get_attribute("d")
    page.click(":focus .facts .link", "relu")
    assert page.text(":focus .title") == "relu"


@pytest.mark.parametrize(("text", "count"), [("  SORT ", 4), ("portable", 5), ("coreml", 2), ("3.0", 1), ("{line}", 4)])
def test_a_search_marks_all_matches_and_says_which_is_current(page, text, count):
    [line] = {op["source"].rpartition("/")[2] for op in reports.two_methods().to_dict()["ops"] if "topk" in op["op"]}
    page.open(reports.two_methods()).click("#open")
    page.click("#search")
    page.press(text.format(line=line))
    assert page.text("#found") == f"1 of {count}" and len(page.shown(".row.match")) == count
    page.press(Keys.ENTER)
    assert page.text("#found") == f"{min(2, count)} of {count}"
    assert page.shown("[aria-current]") == [page.shown(".row.match")[min(1, count - 1)]]
    page.click("#previous")
    assert page.shown("[aria-current]") == page.shown(".row.match")[:1]


def test_a_closed_module_tells_of_the_matches_inside_it(page):
    page.open(reports.encoder()).click("#search")
    page.press("relu")
    assert page.text("#found") == "1 of 10" and "1 found" in page.shown(".row.match")[-1].text
    page.press("!")
    assert page.text("#found") == "No match" and not page.shown(".row.match")
