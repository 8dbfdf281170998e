"""Draws docs/speed.svg from the whole-engine table of docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| ([\w ,-]+) \| ([\w-]+) \|.*?\| \*\*([\d.]+)x\*\* \|", re.MULTILINE)
LEFT, WIDTH, STEP, GAP = 260, 460, 22, 12


def text(x, y, words, extra=""):
    return f'<text x="{x:.0f}" y="{y}" {extra}>{words}</text>'


def main():
    rows = ROW.findall((DOCS / "performance.md").read_text())
    unit = WIDTH / max(float(ratio) for *_, ratio in rows)
    shapes, y, previous = [], 34, None
    for model, workload, ratio in rows:
        if model != previous:
            y, previous = y + GAP, model
            shapes.append(text(12, y + 14, model, 'font-weight="bold"'))
        length = float(ratio) * unit
        shapes.append(text(LEFT - 8, y + 14, workload, 'text-anchor="end"'))
        shapes.append(f'<rect x="{LEFT}" y="{y + 2}" width="{length:.0f}" height="16" fill="#2a7ab0"/>')
        shapes.append(text(LEFT + length + 6, y + 14, f"{ratio}x"))
        y += STEP
    shapes.append(f'<path d="M{LEFT + unit:.0f} 42V{y + 6}" stroke="#222" stroke-dasharray="3"/>')
    shapes.append(text(LEFT + unit, y + 20, "vLLM", 'text-anchor="middle"'))
    shapes.append(
        text(12, 24, "Speed as a multiple of vLLM 0.35's: Gemma 4, int8 cache, H200", 'font-size="15"')
    )
    frame = f'width="{LEFT + WIDTH + 60}" height="{y + 32}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="13">'
    (DOCS / "speed.svg").write_text("\n".join([head, f'<rect {frame} fill="#fff"/>', *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
