"""How long the HTML report of a language model with 30 layers takes to open, beside an empty page."""

import statistics
import tempfile
from pathlib import Path

import lowerkit
from browsers import BROWSERS

ROUNDS = 7
# The clock starts when the browser asks for the file, and this reads it once the first frame has been drawn.
WHEN_DRAWN = "requestAnimationFrame(() => setTimeout(() => arguments[0](performance.now())))"


def time_opening(driver, path):
    driver.get(path.as_uri())
    return driver.execute_async_script(WHEN_DRAWN)


def main():
    task = lowerkit.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    report = lowerkit.lower(task, quantize=lowerkit.Quantize("int4", rounding="nearest")).report
    with tempfile.TemporaryDirectory() as folder:
        page, empty = Path(folder, "report.html"), Path(folder, "empty.html")
        report.to_html(page)
        empty.write_text("<!doctype html><title>Empty</title>")
        print(f"The page has {len(report.to_dict()['ops']):,} ops, and {page.stat().st_size / 1e6:.1f} MB.\n")
        print("| Browser | The report, in ms | An empty page |\n|---|---|---|")
        for name, start in BROWSERS.items():
            with start() as driver:
                times = [[time_opening(driver, path) for path in (page, empty)] for _ in range(ROUNDS)]
            print("| {} | {:.0f} | {:.0f} |".format(name, *map(statistics.median, zip(*times, strict=True))))


if __name__ == "__main__":
    main()
