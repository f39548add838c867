"""Saves charts of a study as SVG files, drawn by the report's own code in a headless Chromium.

python benchmarks/plots.py DIR                                  lists the charts
python benchmarks/plots.py DIR 1=docs/stale.svg 4=docs/age.svg  saves two of them
"""

import argparse
import dataclasses
import re
import sys
import tempfile
from pathlib import Path

from latenthive.cluster.report.study import read_study, write_study_page
from latenthive.protocols.errors import InputError

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from report_browser import CHROMIUM_PATH, launch_chromium, open_report


def minify_svg(svg: str) -> str:
    """Without empty layers, and with plotly's random ids fixed, so that the same chart gives the same file."""
    if uid := re.search(r'id="defs-(\w+)"', svg):
        svg = svg.replace(uid[1], "0")
    svg = re.sub(r' (class|data-[\w-]+)="[^"]*"', "", svg)
    removed_count = 1
    while removed_count:
        svg, removed_count = re.subn(r"<g\b[^>]*/>|<g\b[^>]*></g>", "", svg)
    return svg + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("choices", nargs="*", metavar="NUMBER=FILE")
    parser.add_argument("--width", type=int, default=640)
    arguments = parser.parse_args()
    try:
        study = read_study(arguments.directory)
    except InputError as error:
        parser.error(str(error))
    charts = {str(number): chart for number, chart in enumerate(study.charts, 1)}
    selections = [choice.partition("=")[::2] for choice in arguments.choices]
    if not selections:
        print("\n".join(f"{number}  {chart.title}" for number, chart in charts.items()))
        return
    if not all(number in charts and file for number, file in selections):
        parser.error(f"Choose charts as NUMBER=FILE, with numbers from 1 to {len(charts)}.")
    if CHROMIUM_PATH is None:
        parser.error("Chromium is not on PATH. Install it.")
    with tempfile.TemporaryDirectory() as temporary_directory, launch_chromium() as browser:
        page = write_study_page(dataclasses.replace(study, rows=[]), Path(temporary_directory) / "report.html")
        with open_report(browser, page) as visit:
            for number, file in selections:
                figure = visit.page.locator("figure").nth(int(number) - 1)
                svg = minify_svg(figure.evaluate("(figure, width) => svgOf(figure, width)", arguments.width))
                Path(file).parent.mkdir(parents=True, exist_ok=True)
                Path(file).write_text(svg, encoding="utf-8")
                print(f"{file}: {charts[number].title}, {len(svg) / 1000:.0f} kB")


if __name__ == "__main__":
    main()
