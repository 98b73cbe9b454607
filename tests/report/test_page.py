"""The HTML page, as a browser shows it."""

import json
import re

import numpy as np
import pytest
from paths import ROOT
from story import Story
from workers import at, fail, save, worker

from allotrace.analysis import Analysis
from allotrace.analysis.memory.summary import MemorySummary
from allotrace.multiprocess.merge_findings import run_findings
from allotrace.multiprocess.run_summary import RunSummary
from allotrace.report.html import page as html_page
from allotrace.report.html.pictures import summarize_with_pictures
from allotrace.trace.loading import load_trace
from allotrace.trace.schema import Op
from allotrace.trace.stacks import Frame
from allotrace.units import GIB, MIB, format_bytes

DATA = ROOT / "tests/data"
MARKUP = "</title></pre></script>\"'><script>document.title='run'</script><img src=x><!--$$x$$@{a}"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def find(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())"
        return self.browser.execute_script(script, selector)

    def click(self, selector, text):
        found = self.find(selector)[[each.startswith(text) for each in self.texts(selector)].index(True)]
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", found)
        found.click()

    def wait_for(self, expression):
        from selenium.webdriver.support.wait import WebDriverWait

        WebDriverWait(self.browser, 30, 0.05).until(lambda _: self.browser.execute_script(f"return {expression}"))

    def mouse(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self.browser, duration=0)


@pytest.fixture
def open_report(allotrace, browser, tmp_path):
    def opened(trace):
        assert allotrace("report", str(trace)).returncode == 0
        browser.get((tmp_path / "report.html").as_uri())
        page = Page(browser)
        page.wait_for("Bokeh.documents.length && Bokeh.documents.every(each => each.is_idle)")
        return page

    yield opened
    # A script's error, or anything that the page tried to load and its policy refused, is logged.
    assert [entry for entry in browser.get_log("browser") if entry["level"] != "INFO"] == []


def test_the_chart_zooms_and_its_figures_are_the_summarys(open_report):
    trace = DATA / "recordings/default/transformers_model-ok.arrow"
    page, summary = open_report(trace), MemorySummary(Analysis(load_trace(trace)))
    peak, sites = format_bytes(summary.totals.peak_live_bytes), summary.at_peak["site"]
    roles = {f"{format_bytes(size)} {role}" for role, size in summary.to_json()["peak_by_role"].items() if size}
    assert len(roles) > 3 and roles <= set(page.texts(".legend li"))
    page.click("[data-grouping]", "call site")
    assert f"{peak} live" in page.texts(".moment")[0]
    assert {f"{format_bytes(site.bytes)} {site.name}" for site in sites[:4]} <= set(page.texts(".legend li"))

    ties = [1022 * MIB + MIB // 2, 1023 * MIB + MIB // 2, GIB + GIB // 16]
    assert page.browser.execute_script("return arguments[0].map(formatBytes)", ties) == list(map(format_bytes, ties))

    (chart,) = page.find(".memory .chart")
    page.mouse().move_to_element_with_offset(chart, 200, 0).click_and_hold().move_by_offset(50, 0).move_by_offset(
        50, 0
    ).release().perform()
    page.wait_for("memoryCharts.get(0).figure.x_range.start > 20000")
    page.mouse().move_to_element(page.find("h1")[0]).perform()
    assert f"{peak} live" not in page.texts(".moment")[0]
    page.mouse().double_click(chart).perform()
    page.wait_for("memoryCharts.get(0).figure.x_range.start < 10")

    assert page.texts(".flame button")[0] == f"all  {peak}"
    page.click(".flame button", sites[2].name)
    widths = {button.size["width"] for button in page.find(".flame button")[:2]}
    assert len(widths) == 1 and not any(sites[0].name in text for text in page.texts(".flame button"))


def test_a_race_is_drawn_on_its_streams(open_report, tmp_path):
    story = Story()
    owner, reader, pool = story.stream(), story.stream(), story.pool()
    data = story.take(pool, MIB, owner)
    story.memset(data, owner)
    story.follow(reader, owner)
    story.launch(reader, data, kernel="consume")
    story.free(data)
    story.memset(story.take(pool, MIB, owner), owner)
    page = open_report(save(tmp_path / "run", story))
    lanes = dict(zip((lane.rect["y"] for lane in page.find(".lane")), page.texts(".lane"), strict=True))
    calls = {text.split("\n")[0]: call.rect for text, call in zip(page.texts(".call"), page.find(".call"), strict=True)}
    use, free = (next(box for text, box in calls.items() if text.startswith(role)) for role in ("1. use", "2. free"))
    assert (lanes[use["y"]], lanes[free["y"]]) == tuple(map(Analysis(story.trace()).streams.name, (reader, owner)))
    assert "cudaStreamWaitEvent" in calls
    arrow = page.find(".race line")[0].rect
    assert use["x"] < arrow["x"] < use["x"] + use["width"] < free["x"] < arrow["x"] + arrow["width"]


def test_a_run_leads_with_its_failed_process_and_its_tables_sort(open_report):
    page = open_report(DATA / "dask_skew")
    assert page.texts("#run td:nth-child(1)")[0] == "worker 11"
    assert page.texts("#run .failed")[0] == "error: out-of-memory"
    assert page.texts(".memory:not([hidden]) h2") == ["Memory of worker 11"]
    page.click("#run th button", "process")
    assert page.texts("#run td:nth-child(1)") == ["worker 0", "worker 1", "worker 2", "worker 11"]
    for expected in (["176 MiB", *["4 MiB"] * 3], [*["4 MiB"] * 3, "176 MiB"]):
        page.click("#run th button", "live at the end")
        assert page.texts("#run td:nth-child(6)") == expected
    page.click("#run .link", "worker 2")
    assert "84.04 MiB live" in page.texts(".memory:not([hidden]) .moment")[0]


def test_text_from_a_trace_stays_text_and_nothing_is_loaded(open_report, tmp_path):
    def hostile(number):
        story = worker(number, worker=f"{number}{MARKUP}", command=[MARKUP, "a\x1b\u202eb"], notices=[MARKUP])
        story.add(Op.MARK_BEGIN, label=MARKUP, value=1)
        block = story.malloc((1 + 9 * number) * GIB, stream=story.stream(), **at(3, f"{MARKUP}\u202e"))
        story.launch(story.stream(), block, kernel=MARKUP)
        fail(story, 20 * GIB, GIB, **at(4, MARKUP))
        return story

    page = open_report(save(tmp_path / "run", hostile(0), hostile(1)))
    page.click("[data-grouping]", "call site")
    assert page.browser.title == "allotrace: A run of 2 processes" and not page.find("img, link, iframe")
    for selector in (".legend li", ".flame button", "#run .link", "article", "td", ".warning"):
        assert any(MARKUP in text for text in page.texts(selector)), selector
    html = (tmp_path / "report.html").read_text()
    assert (
        page.find(".race") and "a\\x1b\\u202eb" in html and "\u202e" not in "".join(page.texts("body > :not(script)"))
    )
    assert page.browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def render(story, points=5000):
    process, pictures = summarize_with_pictures(story.trace(), points)
    run = RunSummary([process])
    return html_page.render_page(run, [pictures], run_findings(run), 0)


def test_a_long_trace_keeps_its_spike_in_few_points():
    story = Story()
    pool = story.pool(size=64 * MIB)
    for turn in range(1000):
        story.free(story.take(pool, 60 * MIB if turn == 433 else MIB, **at(1 + (turn == 433))))
    data = json.loads(re.search(r'id="data">(.*?)</script>', render(story, 50))[1])["processes"][0]["memory"]
    edges, live = np.cumsum(data["edges"]), np.cumsum(data["live"])
    assert len(live) <= 51 and sorted(live)[-2:] == [MIB, 60 * MIB]
    assert edges[live.argmax()] <= 2 + 2 * 433 < edges[live.argmax() + 1]
    assert (sum(np.cumsum(band["steps"]) for band in data["bands"]["site"]) == live).all()


def test_the_page_stays_under_5_mb_and_says_what_it_left_out():
    story = Story()
    for line in range(12):
        frames = [Frame("/app/" + "<" * 2000, 100 * line + depth + 1, "&" * 2000) for depth in range(40)]
        block = story.malloc(frames=frames)
        story.free(block, frames=frames), story.free(block, result=1, frames=frames)
    html = render(story)
    assert 2_000_000 < len(html.encode()) < 5_000_000
    assert "error[invalid-free]" in html and "more lines)" in html
