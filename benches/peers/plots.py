"""Draws a sweep with gnuplot, in colours that show on both light and dark backgrounds."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from systems import KIB, MIB, run

INK = "#7d8590"
STYLES = {
    "weft": "lc rgb '#2f81f7' lw 3 pt 7",
    "UCX": "lc rgb '#db6d28' lw 1.5 pt 5",
    "libfabric": "lc rgb '#2ea043' lw 1.5 pt 9",
    "bare": f"lc rgb '{INK}' lw 1.5 pt 6 dt 2",
}


def size_name(size: int) -> str:
    if size >= MIB:
        return f"{size // MIB} MiB"
    return f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def quoted(text: str) -> str:
    """A gnuplot string in which nothing is special. gnuplot escapes it for the SVG."""
    return "'" + "".join(filter(str.isprintable, text)).replace("'", "''") + "'"


def draw(path: Path, title: str, unit: str, curves: Mapping[str, Mapping[int, float]]) -> None:
    """`curves` has each system's figure at each size."""
    sizes = sorted({size for curve in curves.values() for size in curve})
    ticks = ", ".join(f"{quoted(size_name(size))} {size}" for size in sizes)
    lines = [f"'-' with linespoints {STYLES[name]} ps 0.6 title {quoted(name)}" for name in curves]
    ink = f"textcolor rgb '{INK}'"
    script = [
        "set terminal svg size 640,380 font 'sans-serif,13' noenhanced",
        f"set title {quoted(title)} {ink}",
        f"set xlabel 'message size' {ink}",
        f"set ylabel {quoted(unit)} {ink}",
        "set logscale xy",
        f"set xrange [{sizes[0] / 1.5}:{sizes[-1] * 1.5}]",
        f"set border 3 lc rgb '{INK}'",
        f"set xtics nomirror ({ticks}) {ink}",
        f"set ytics nomirror {ink}",
        f"set grid lc rgb '{INK}' lw 0.3",
        f"set key top left reverse Left {ink}",
        "plot " + ", ".join(lines),
    ]
    for curve in curves.values():
        script += [*(f"{size} {figure}" for size, figure in curve.items()), "e"]
    with tempfile.NamedTemporaryFile("w") as file:
        print(*script, sep="\n", file=file, flush=True)
        picture = run(["gnuplot", file.name])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(picture.rstrip() + "\n")
