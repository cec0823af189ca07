"""The HTML report, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from conformance.report.page import render_page
from conformance.results import Detail, Traces, TrainerName
from tests.suite.commands import report_of

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '"></li><script>window.injected = 1</script><img src=x onerror="window.injected = 1"> {{ 7 * 7 }}'
FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]
FLAGS += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
DRIVER = """
<script>
const items = [...document.querySelectorAll("#results > li")];
const shown = () => items.filter(item => item.offsetParent).map(item => item.id);
function choose(name, value) {
  const form = document.getElementById("filters");
  form.reset();
  form.elements.status.value = "";
  form.elements[name].value = value;
  form.elements[name].dispatchEvent(new Event("input", {bubbles: true}));
  return shown();
}
addEventListener("load", () => {
  const seen = {first: shown(), all: choose("status", "")};
  Object.assign(seen, {status: choose("status", "fail"), level: choose("level", "should")});
  Object.assign(seen, {family: choose("family", "order"), text: choose("text", "CALLBACK.setup")});
  const link = document.querySelector("#grid .fail");
  link.click();
  Object.assign(seen, {
    followed: [location.hash, shown().length],
    cell: [link.closest("tr").cells[0].textContent, link.closest("td").cellIndex],
    difference: [...document.querySelector(".differs").cells].map(cell => cell.textContent),
    heading: document.querySelector("h1").textContent,
    injected: window.injected ?? document.images.length,
    requests: performance.getEntriesByType("resource").length,
  });
  document.body.textContent = JSON.stringify(seen);
});
</script>
"""


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the path")
def test_the_page_filters_links_and_keeps_text_as_text(tmp_path):
    results = {"profiling/module.setup": "fail", "profiling/callback.setup": "pass", "order/core.sized": "unsupported"}
    traces = Traces(expected=("same", "wanted"), observed=("same", MARKUP), first_difference=1)
    report = report_of(results, should=["order/core.sized"], message=MARKUP).model_copy(
        update={
            "trainer": TrainerName(name=MARKUP, version="1"),
            "bridges": (MARKUP,),
            "known_failure_problems": (MARKUP,),
            "details": {"profiling/module.setup": Detail(cause=MARKUP + ".", traces=traces)},
        }
    )
    page = tmp_path / "report.html"
    page.write_text(render_page(report) + DRIVER, encoding="utf-8")
    command = [BROWSER, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout

    assert json.loads(html.unescape(re.search(r"<body>(\{.*\})", dom)[1])) == {
        "first": ["profiling/module.setup"],
        "all": ["profiling/module.setup", "order/core.sized", "profiling/callback.setup"],
        "status": ["profiling/module.setup"],
        "level": ["order/core.sized"],
        "family": ["order/core.sized"],
        "text": ["profiling/callback.setup"],
        "followed": ["#profiling/module.setup", 3],
        "cell": ["setup", 1],
        "difference": ["2", "wanted", MARKUP],
        "heading": f"{MARKUP} 1",
        "injected": 0,
        "requests": 0,
    }
