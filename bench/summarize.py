"""Rewrites the manual's speed tables and its chart from the cells in docs/figures/.

A comment such as `<!-- table: linear -->` stands before a table that is made whole here. In any
other table, a row that names a line of `./dev bench` has its figures filled in by column.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import TypeAlias

PROJECT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/performance.md")
CHART = "docs/linear-speed-up.svg"

Cell: TypeAlias = dict[str, str]
Measure: TypeAlias = Callable[[list[Cell]], str]

# The columns that say which case a row is. The others are measured.
_CASE = (
    *("format", "n", "k", "m", "block", "batch", "queries", "keys"),
    *("linears", "case", "op", "dtype", "line"),
)

_TEN = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k")
_LOW_BIT = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "nvfp4")
_BLOCKS = ("q4_k:128x8x2048x768", "mxfp4:32x4x2880x2880", "q4_k:8x2x4096x14336")
_YARDSTICKS = {"fp8": "q8_0", "int8": "q8_0", "int4": "q4_0"}
_BEHIND = 1.1
_OPS = {
    "add, mul, swiglu": ("add", "mul", "swiglu"),
    "add of a broadcast row or column": ("add_row", "add_column"),
    "silu, exp, log, cast": ("silu", "exp", "log", "cast"),
    "tanh, gelu": ("tanh", "gelu"),
    "pow": ("pow",),
    "Norms with a weight, softmax": ("rms_norm", "l2_norm", "layer_norm", "softmax"),
    "A chain of four functions on three arrays": ("map_chain",),
    "Copy between views, transpose": ("map_copy", "transpose"),
    "Sum of each row or column": ("sum_rows", "sum_columns"),
}
_PRODUCTS = {
    "Matmul, 1 x 3072 x 768": "1x1x3072x768",
    "Matmul, 1024 x 3072 x 768": "1x1024x3072x768",
    "Matmul, 4096 x 4096 x 4096": "1x4096x4096x4096",
    "384 matmuls, 128 x 128 x 64": "384x128x128x64",
    "ViT's patches, 32 images": "32xvit_patches",
    "ResNet's 3 x 3, 32 images": "32xresnet_3x3",
    "Whisper's convolution, 32 clips": "32xwhisper",
    "Depthwise 3 x 3, 32 images": "32xdepthwise_3x3",
}
# For a column's heading: its file, and how its line's name follows from the row's.
_COLUMNS = {
    "Ballast": ("serving", "", ""),
    "H200": ("serving", "", ""),
    "H100": ("serving-h100", "", ""),
    "From Python": ("serving", "_us$", "_python_us"),
    "ggml": ("serving", "^", "ggml_"),
    "ggml-rpc": ("serving", "^", "ggml_rpc_"),
    "PyTorch": ("serving", "^", "torch_"),
    "Over PyTorch": ("serving", "_[a-z]+_s$", "_over_torch"),
}


def read(path: Path) -> list[Cell]:
    """A file may have several runs' output, one after another. A case's last figures count."""
    cases: dict[tuple[str | None, ...], Cell] = {}
    columns: list[str] = []
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        fields = line.split("\t")
        if line.startswith("#") or len(fields) < 2:
            continue
        if fields[0] in _CASE:
            columns = fields
            continue
        cell = {name: field for name, field in zip(columns, fields, strict=True) if field}
        cases.setdefault(tuple(map(cell.get, _CASE)), {}).update(cell)
    return list(cases.values())


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _bold_if(condition: bool, text: str) -> str:
    return f"**{text}**" if condition else text


def _row(fields: Iterable[str]) -> str:
    return "".join(f"| {field} " if field else "| " for field in fields) + "|"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = "|---|" + "--:|" * (len(headings) - 1)
    return "\n".join([_row(headings), rule, *(_row(row) for row in rows if any(row[1:]))])


def _where(cells: list[Cell], column: str, *values: str) -> list[Cell]:
    return [cell for cell in cells if cell[column] in values]


def _values(cells: list[Cell], column: str) -> list[float]:
    return [float(cell[column]) for cell in cells if column in cell]


def _speed_ups(cells: list[Cell]) -> list[float]:
    compared = [cell for cell in cells if "ggml_microseconds" in cell]
    return [float(cell["ggml_microseconds"]) / float(cell["microseconds"]) for cell in compared]


def _mean(cells: list[Cell]) -> str:
    return f"{geometric_mean(ratios):.2f}" if (ratios := _speed_ups(cells)) else ""


def _worst(cells: list[Cell]) -> str:
    return _bold_if(min(ratios) < 1, f"{min(ratios):.2f}") if (ratios := _speed_ups(cells)) else ""


def _share(cells: list[Cell]) -> str:
    shares = _values(cells, "share_of_h200_floor")
    return f"{geometric_mean(shares):.0%}" if shares else ""


def _total(cells: list[Cell], column: str = "microseconds") -> str:
    return _number(sum(values)) if (values := _values(cells, column)) else ""


def _tokens(cells: list[Cell]) -> list[str]:
    return sorted({cell["m"] for cell in cells}, key=int)


def _by_tokens(heading: str, rows: Sequence[tuple[str, list[Cell], Measure]]) -> str:
    tokens = _tokens([cell for _, cells, _ in rows for cell in cells])
    return _table(
        [heading, f"M={tokens[0]}", *tokens[1:]],
        ([name, *(of(_where(cells, "m", m)) for m in tokens)] for name, cells, of in rows),
    )


def linear(cells: list[Cell]) -> str:
    ten, low_bit = _where(cells, "format", *_TEN), _where(cells, "format", *_LOW_BIT)
    table = _by_tokens(
        "Speed-up over ggml",
        [
            ("The ten formats", ten, _mean),
            ("Their worst case", ten, _worst),
            ("Their share of the floor", ten, _share),
            ("IQ4_NL, IQ4_XS", _where(cells, "format", "iq4_nl", "iq4_xs"), _mean),
            ("MXFP4", _where(cells, "format", "mxfp4"), _mean),
            ("IQ1_S to IQ3_S, NVFP4", low_bit, _mean),
            ("Their worst case", low_bit, _worst),
        ],
    )
    few, more = (_mean(_where(ten, "m", *ms.split())) for ms in ("2 4 8 16", "32 64 128"))
    return f"{table}\n\nThe ten formats' mean is {few} from M=2 to 16, and {more} from 32 to 128."


def speed_ups(cells: list[Cell]) -> str:
    rows = [("Geometric mean", cells, _mean), ("Worst case", cells, _worst)]
    return _by_tokens("Speed-up over ggml", rows)


def layouts(cells: list[Cell]) -> str:
    times = {(c["format"], c["n"], c["k"], c["m"]): float(c["microseconds"]) for c in cells}

    def slowdown(some: list[Cell]) -> str:
        ratios = [
            float(cell["microseconds"]) / times[base]
            for cell in some
            if (base := (yardstick(cell["format"]), cell["n"], cell["k"], cell["m"])) in times
        ]
        return _bold_if(max(ratios) > _BEHIND, f"{max(ratios):.2f}") if ratios else ""

    def yardstick(name: str) -> str:
        return _YARDSTICKS.get(name.partition("_")[0], "")

    own = {name: _where(cells, "format", name) for name, *_ in sorted(times) if yardstick(name)}
    rows = [(f"{n.upper()} over {yardstick(n).upper()}", some, slowdown) for n, some in own.items()]
    behind = [name.upper() for name, some in own.items() if "*" in slowdown(some)]
    verdict = f"More than 10% behind in some case: {', '.join(behind) or 'none'}."
    return f"{_by_tokens('Time, in the worst shape', rows)}\n\n{verdict}"


def attention(cells: list[Cell]) -> str:
    peers = ("cudnn", "flash", "ggml_microseconds")
    return _table(
        ["Batch x queries x keys", "Time", "Share of the floor", "cuDNN", "PyTorch flash", "ggml"],
        (
            [
                f"{cell['batch']} x {cell['queries']} x {cell['keys']}",
                _total([cell]),
                _share([cell]),
                *(_total([cell], peer) for peer in peers),
            ]
            for cell in cells
        ),
    )


def experts(cells: list[Cell]) -> str:
    rows: list[tuple[str, list[Cell], Measure]] = []
    for block in dict.fromkeys(cell["block"] for cell in cells):
        dtype, count, used, width, hidden = re.split(r"(?:(?<=\d)x|:)", block)
        name = f"{dtype.upper()}: {count}, {used}, {width} x {hidden}"
        rows.append((name, _where(cells, "block", block), _total))
        rows.append(("Its speed-up over ggml", _where(cells, "block", block), _worst))
    rows.append(("Mean speed-up of the first three", _where(cells, "block", *_BLOCKS), _mean))
    return _by_tokens("Experts, used, width x hidden", rows)


def adapters(cells: list[Cell]) -> str:
    columns = ("microseconds", "added", "h200_floor_of_added")
    return _table(
        ["Sequences x tokens x adapters x rank", "The Linears", "Added", "Floor of the added"],
        (
            [case.replace("x", " x "), *(_total(_where(cells, "case", case), c) for c in columns)]
            for case in dict.fromkeys(cell["case"] for cell in cells)
        ),
    )


def elementwise(cells: list[Cell]) -> str:
    def least(ops: Sequence[str], dtype: str) -> str:
        share = min(_values(_where(_where(cells, "op", *ops), "dtype", dtype), "share_of_copy"))
        return _bold_if(share < 0.8, f"{share:.0%}")

    rows = ([name, least(ops, "f32"), least(ops, "f16")] for name, ops in _OPS.items())
    return _table(["The slowest of", "F32", "F16"], rows)


def product(cells: list[Cell]) -> str:
    cases = {cell["case"]: cell for cell in cells}
    return _table(
        ["Case", "Time", "TFLOP/s"],
        (
            [name, _total([cases[case]]), f"{float(cases[case]['gigaflops']) / 1000:.1f}"]
            for name, case in _PRODUCTS.items()
        ),
    )


# For a table's name: its file, and what makes it.
_TABLES: dict[str, tuple[str, Callable[[list[Cell]], str]]] = {
    "linear": ("linear", linear),
    "layouts": ("linear-layouts", layouts),
    "other shapes": ("linear-shapes", speed_ups),
    "other GPUs": ("linear-80", speed_ups),
    "attention": ("attention", attention),
    "experts": ("experts", experts),
    "adapters": ("adapters", adapters),
    "elementwise": ("elementwise", elementwise),
    "product": ("product", product),
}


def _remake(match: re.Match[str], folder: Path) -> str:
    """A file's lines that start with `# Note:` go below its table."""
    name, make = _TABLES[match[1]]
    if not (path := folder / f"{name}.tsv").exists():
        return match[0]
    notes = re.findall(r"^# Note: (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    source = "\n".join([f"The cells are in [{path.name}](figures/{path.name}).", *notes])
    return f"<!-- table: {match[1]} -->\n{make(read(path))}\n\n{source}\n<!-- end -->"


def _fill(table: str, lines: dict[str, dict[str, float]]) -> str:
    """A row's lines are named in its first field, as `code` or in a comment."""
    heading, rule, *body = table.splitlines()
    headings, *rows = ([f.strip() for f in row[1:-1].split("|")] for row in [heading, *body])
    if not _COLUMNS.keys() & headings:
        return table
    for row in rows:
        names = re.findall(r"(?:`|<!-- )(\w+)(?:`| -->)", row[0])
        for index, column in enumerate(headings):
            if column in _COLUMNS:
                file, pattern, replacement = _COLUMNS[column]
                found = [lines[file].get(re.sub(pattern, replacement, name)) for name in names]
                figures = "; ".join(_number(value) for value in found if value is not None)
                row[index] = figures or ("" if pattern else "Not measured")
    return "\n".join([heading, rule, *map(_row, rows)]) + "\n"


def rewrite(page: str, folder: Path) -> str:
    lines = {
        path.stem: {cell["line"]: float(cell["value"]) for cell in read(path)}
        for path in folder.glob("serving*.tsv")
    }
    named_rows = r"^\|.*\n\|-.*\n(?:\|[^|]*(?:`|<!--).*\n)+"
    page = re.sub(named_rows, lambda match: _fill(match[0], lines), page, flags=re.MULTILINE)
    whole = r"<!-- table: (.*?) -->.*?<!-- end -->"
    return re.sub(whole, lambda match: _remake(match, folder), page, flags=re.DOTALL)


def chart(cells: list[Cell]) -> str:
    ten = _where(cells, "format", *_TEN)
    ratios = {int(m): _speed_ups(_where(ten, "m", m)) for m in _tokens(ten)}
    top = math.ceil(max(map(geometric_mean, ratios.values())) + 0.4)

    def x(m: int) -> int:
        return round(60 + 550 * math.log(m, max(ratios)))

    def y(ratio: float) -> int:
        return round(290 - 260 * ratio / top)

    def text(left: int, down: int, words: object, anchor: str = "end", fill: str = "#000") -> str:
        return f'<text x="{left}" y="{down}" text-anchor="{anchor}" fill="{fill}">{words}</text>'

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 340" width="640"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="640" height="340" fill="#fff"/>',
        text(50, 18, "Linear on an H200: speed-up over ggml, ten formats, three shapes", "start"),
        text(335, 330, "Tokens (M)", "middle"),
        text(618, y(1) - 5, "ggml", fill="#555"),
        *(text(x(m), 308, m, "middle") for m in ratios),
    ]
    for ratio in range(top + 1):
        rule = f'<path d="M50 {y(ratio)}H620" stroke="{"#555" if ratio == 1 else "#ddd"}"/>'
        parts.append(rule + text(42, y(ratio) + 4, f"{ratio}x"))
    curves: list[tuple[str, Callable[[list[float]], float], str, int]] = [
        ("geometric mean", geometric_mean, "#1f5fbf", -14),
        ("worst case", min, "#c0561b", 20),
    ]
    for name, of, colour, shift in curves:
        points = [(x(m), y(of(some))) for m, some in ratios.items()]
        path = " ".join(f"{left},{down}" for left, down in points)
        parts.append(f'<polyline fill="none" stroke="{colour}" stroke-width="2" points="{path}"/>')
        parts += (f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points)
        parts.append(text(618, points[-1][1] + shift, name, fill=colour))
    return "\n".join([*parts, "</svg>\n"])


def outputs() -> dict[Path, str]:
    """What each file that has figures should hold."""
    folder = PROJECT / "docs/figures"
    pages = {PROJECT / page: (PROJECT / page).read_text(encoding="utf-8") for page in PAGES}
    return {path: rewrite(page, folder) for path, page in pages.items()} | {
        PROJECT / CHART: chart(read(folder / "linear.tsv"))
    }


if __name__ == "__main__":
    for target, content in outputs().items():
        target.write_text(content, encoding="utf-8")
