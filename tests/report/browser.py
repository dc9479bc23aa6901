"""Headless Chromium with its network switched off."""

import os
import tempfile
from pathlib import Path

from tests.support import program, wait_until

DESKTOP, PHONE = (1280, 900), (375, 740)
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)
_CHARTS = """
return [...document.querySelectorAll("figure")].map((figure) => {
  const marks = [...figure.querySelectorAll(".js-line, path.point, .point path")];
  const frame = figure.querySelector(".main-svg").getBoundingClientRect();
  return {
    title: figure.querySelector("figcaption").textContent,
    key: [...figure.querySelectorAll(".key span")].map((entry) => entry.textContent),
    traces: figure.querySelector(".chart").data.map(({label, x, y, text}) => ({label, x, y, text})),
    marks: marks.filter((mark) => mark.getTotalLength() > 0).length,
    rules: figure.querySelectorAll(".shapelayer path").length,
    fits: frame.width > 200 && frame.right <= figure.getBoundingClientRect().right,
  };
});
"""


class Browser:
    def __init__(self):
        from selenium import webdriver

        options = webdriver.ChromeOptions()
        options.binary_location = program("chromium")
        for flag in _FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
            options.add_argument(flag)
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        # Chromium leaves files in its temporary directory, whose path must be short for a socket.
        self._scratch = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        environment = os.environ | {"TMPDIR": self._scratch.name}
        service = webdriver.ChromeService(program("chromedriver"), env=environment)
        self.driver = webdriver.Chrome(options, service)
        self.driver.set_network_conditions(offline=True, latency=0, throughput=0)

    def close(self):
        self.driver.quit()
        self._scratch.cleanup()

    def open(self, page, size=DESKTOP):
        metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1}
        self.driver.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride", {**metrics, "mobile": size == PHONE}
        )
        self.driver.get(Path(page).as_uri())
        self._settle()

    def click(self, selector):
        self.run("document.querySelector(arguments[0]).click()", selector)
        self._settle()

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def text(self, selector):
        return self.run("return document.querySelector(arguments[0]).textContent", selector)

    def charts(self):
        return {chart["title"]: chart for chart in self.run(_CHARTS)}

    def _settle(self):
        def drawn():
            done = self.run("return document.body.dataset.state") == "drawn"
            assert self.driver.get_log("browser") == []
            return done

        wait_until(drawn)
