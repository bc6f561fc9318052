"""Starts headless Chromium and Firefox. Their drivers are looked for on the PATH and where .ci/run puts them."""

import os
import shutil

from selenium import webdriver

from lowerkit.files import user_cache

_TOOLS = f"{os.environ.get('PATH', '')}{os.pathsep}{user_cache.locate('geckodriver') / 'bin'}"


def find(*names):
    if path := next(filter(None, (shutil.which(name, path=_TOOLS) for name in names)), None):
        return path
    raise FileNotFoundError(f"it needs {names[0]} on the PATH")


def start_chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = find("chromium", "google-chrome")
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--hide-scrollbars"):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(find("chromedriver")))


def start_firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = find("firefox-esr", "firefox")
    options.add_argument("--headless")
    return webdriver.Firefox(options, webdriver.FirefoxService(find("geckodriver")))


BROWSERS = {"chromium": start_chromium, "firefox": start_firefox}
