import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
from report_browser import CHROMIUM_PATH, launch_chromium, open_report

from latenthive.cluster.report.charts import Chart, Series, VerticalLine
from latenthive.cluster.report.run import write_run_report
from latenthive.cluster.report.study import write_study_report

pytestmark = pytest.mark.skipif(CHROMIUM_PATH is None, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def get_svg_labels(svg):
    return {"".join(text.itertext()) for text in ElementTree.fromstring(svg).iterfind(".//{*}text")}


def export_svg(page, figure):
    with page.expect_download() as download:
        figure.get_by_role("button", name="SVG").click()
    return download.value.suggested_filename, Path(download.value.path()).read_text()


def test_run_report_renders_offline_escapes_markup_and_shows_anomaly(browser, finished_run, markup):
    with open_report(browser, write_run_report(finished_run)) as loaded_page:
        page = loaded_page.page
        assert page.locator("figure").count() == page.locator("figure:has(.trace .point)").count() == 10
        assert page.locator(".episode .text").all_inner_texts() == [markup] * 5
        assert page.locator("main b, main img").count() == 0

        figure = page.locator("figure.timeline")
        assert figure.locator(".shapelayer path").get_attribute("d").count("M") == 1
        page.get_by_role("button", name="stale-read").click()
        figure.get_by_text("remember, line 2").wait_for()
        range_start, range_end = figure.locator(".plot").evaluate("plot => plot.layout.xaxis.range")
        assert range_start < 1 and 3.25 < range_end < 10
        name, svg = export_svg(page, figure)
        assert name == "reads-and-writes.svg"
        assert {"<b>writer</b>", "recall from local, line 6", "Seconds"} <= get_svg_labels(svg)

        page.set_viewport_size({"width": 360, "height": 700})
        page.wait_for_function("() => document.documentElement.scrollWidth === 360", timeout=30_000)
        assert (loaded_page.errors, loaded_page.requests) == ([], [])


def test_study_report_escapes_labels_in_page_and_svg(browser, tmp_path, markup):
    line = Series(f"name {markup}", [1, 2], [1, 2], low=[0.5, None], high=[2, None])
    charts = [
        Chart(
            markup, f"x {markup}", "<i>y</i>", (line,), log_x=True, note=markup, marks=(VerticalLine(2, "<b>mark</b>"),)
        ),
        Chart("Bars", "x", "y", (Series("", [markup, "2020-01-01"], [1, None]),), "bar"),
    ]
    with open_report(browser, write_study_report(tmp_path, markup, markup, charts, [{markup: markup}])) as loaded_page:
        page = loaded_page.page
        for selector in ("h1", ".lede", "h3", "figcaption", "th", "td"):
            assert page.locator(selector).first.inner_text() == markup
        assert page.locator(".legendtext").text_content() == f"name {markup}"
        lines, bars = (export_svg(page, figure)[1] for figure in page.locator("figure").all())
        assert {f"name {markup}", f"x {markup}", "<i>y</i>", "<b>mark</b>"} <= get_svg_labels(lines)
        assert {markup, "2020-01-01"} <= get_svg_labels(bars)
        compact = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/plots.py"))["minify_svg"](lines)
        assert get_svg_labels(compact) == get_svg_labels(lines) and len(compact) < len(lines)
        assert (loaded_page.errors, loaded_page.requests) == ([], [])

        # The Content-Security-Policy blocks an injected script.
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))")
        assert page.evaluate("window.ran") is None
