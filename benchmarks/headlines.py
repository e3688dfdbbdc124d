"""Draw the first table of docs/benchmarks.md as docs/images/speed.png."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (.+?) \| (.+?) \| ([\d.]+)(?: to ([\d.]+))?× \|$", re.MULTILINE)

if __name__ == "__main__":
    rows = ROW.findall((DOCS / "benchmarks.md").read_text("utf-8").partition("\n## ")[0])
    figure, panel = pyplot.subplots(figsize=(9, 0.3 * len(rows) + 0.8), layout="constrained")
    for job, peer, least, most in rows:
        label, ends = f"{job}, beside {peer}".replace("`", ""), [float(least), float(most or least)]
        panel.plot(ends, [label, label], "o-", linewidth=4, color="#1f5fa8" if ends[0] >= 1 else "#c0392b")
    ticks = 0.25, 0.5, 1, 2, 5, 10, 25, 100
    panel.set(xscale="log", xlabel="times as fast as the peer")
    panel.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    panel.minorticks_off()
    panel.axvline(1, color="black", linewidth=1)
    panel.invert_yaxis()
    panel.grid(color="#eeeeee")
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)
