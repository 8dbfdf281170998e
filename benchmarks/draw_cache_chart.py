"""Draws docs/cache_formats.svg from the accuracy table of docs/kv-cache.md."""

import math
import re

from draw_chart import DOCS, text

ROW = re.compile(r"^\| `?([^|`]+)`?[^|]* \| ([\d.]+) MiB \| ([\d.]+) \|", re.MULTILINE)
LEFT, TOP, WIDTH, HEIGHT = 70, 44, 590, 270
MOST_MIB, DECADES = 400, (-4, -3, -2, -1)
RECOMMENDED = "int8_per_token_head", "int4_recent_int8", "int3_recent_int8"


def place(mib, kl):
    height = (math.log10(kl) - DECADES[0]) / (DECADES[-1] - DECADES[0])
    return LEFT + (mib - 100) / (MOST_MIB - 100) * WIDTH, round(TOP + (1 - height) * HEIGHT)


def main():
    shapes = [
        text(
            12,
            24,
            "Mean KL on SmolLM2-135M, by cache format: lower and further left is better",
            'font-size="15"',
        )
    ]
    for decade in DECADES:
        _, y = place(100, 10**decade)
        shapes.append(f'<path d="M{LEFT} {y}h{WIDTH}" stroke="#ddd"/>')
        shapes.append(text(LEFT - 8, y + 4, f"{10**decade:g}", 'text-anchor="end"'))
    for mib in range(100, MOST_MIB + 1, 50):
        shapes.append(text(place(mib, 1)[0], TOP + HEIGHT + 20, mib, 'text-anchor="middle"'))
    caption = "MiB for a request of 32k tokens on Gemma 4 26B-A4B"
    shapes.append(text(LEFT + WIDTH / 2, TOP + HEIGHT + 42, caption, 'text-anchor="middle"'))
    for name, mib, kl in ROW.findall((DOCS / "kv-cache.md").read_text()):
        x, y = place(float(mib), float(kl))
        colour = "#2a7ab0" if name in RECOMMENDED else "#888"
        shapes.append(f'<circle cx="{x:.0f}" cy="{y}" r="5" fill="{colour}"/>')
        shapes.append(text(x + 10, y + 4, name, f'fill="{colour}"'))
    frame = f'width="{LEFT + WIDTH + 30}" height="{TOP + HEIGHT + 56}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="13">'
    (DOCS / "cache_formats.svg").write_text(
        "\n".join([head, f'<rect {frame} fill="#fff"/>', *shapes, "</svg>\n"])
    )


if __name__ == "__main__":
    main()
