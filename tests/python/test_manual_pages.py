"""The manual's links, and the way of its figures from the benchmarks into its tables."""

import re
import runpy
from pathlib import Path

import pytest
from figures import Figures

PROJECT = Path(__file__).resolve().parents[2]

pytestmark = pytest.mark.skipif(not (PROJECT / "README.md").exists(), reason="it is not a checkout")


@pytest.fixture(scope="module")
def summarize():
    return runpy.run_path(str(PROJECT / "bench/summarize.py"))


def prose_of(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, path, anchor)
        for page in [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")]
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page))
    ]
    assert len(links) > 100
    broken = []
    for page, path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_tables_agree_with_the_cells(summarize):
    stale = [path for path, new in summarize["outputs"]().items() if path.read_text("utf-8") != new]
    assert not stale, "run bench/summarize.py"


def test_a_table_has_geometric_means_of_the_latest_cells(summarize, tmp_path):
    (tmp_path / "linear-80.tsv").write_text(
        "format\tm\tmicroseconds\tggml_microseconds\nq4_0\t1\t1\t8\nq8_0\t1\t9\t2\nq8_1\t1\t3\t\n"
        "# speed_up\tcases\nformat\tm\tmicroseconds\nq8_0\t1\t4\n"
    )
    page = summarize["rewrite"]("<!-- table: other GPUs -->\n<!-- end -->", tmp_path)
    assert "| Geometric mean | 2.00 |\n| Worst case | **0.50** |\n" in page


def test_a_run_replaces_only_its_own_lines(summarize, tmp_path):
    first = Figures(tmp_path / "serving.tsv")
    first.add("a_tok_s", 1)
    first.add("ggml_a_tok_s", 250, [0.004])
    Figures(tmp_path / "serving.tsv").add("a_tok_s", 12345.6)
    table = "| Line | Ballast | ggml |\n|---|---|---|\n| `a_tok_s` | {} |\n| `b_tok_s` | {} |\n"
    page = summarize["rewrite"](table.format("7 | 7", "7 | 7"), tmp_path)
    assert page == table.format("12,346 | 250", "Not measured |")
