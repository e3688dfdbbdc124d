"""Calibrate a fleet of sensors against references, on a raw stream with spikes, fill values and a real break.

Pass a file name to save a picture, which needs the `plot` extra.
"""

import sys

import numpy as np
import polars as pl

from streamols import DecayingOLS, Grouped, ResidualDrift

# A reading a minute from each of 20 sensors, for a day. At 16:00 sensor 0 is knocked, and its gain rises by a tenth.
rng = np.random.default_rng(0)
minute, sensor = np.divmod(np.arange(1440 * 20), 20)
gain = np.linspace(0.1, 0.12, 20)[sensor] * np.where((sensor == 0) & (minute >= 960), 1.1, 1.0)  # °C per mV
millivolts = 200 + 50 * np.sin(minute / 12 + sensor) + rng.normal(0, 5, len(minute))
celsius = gain * millivolts + rng.normal(0, 0.2, len(minute))

# Now and then a reference spikes, or a logger writes -999 for a reading.
is_spike, is_fill = rng.random((2, len(minute))) < [[0.004], [0.001]]
celsius[is_spike] += rng.uniform(20, 200, is_spike.sum())
millivolts[is_fill] = -999
readings = pl.DataFrame({"sensor": sensor, "ts": 60 * minute, "millivolts": millivolts})

plain = DecayingOLS("30m", fit_intercept=False, time="ts", min_periods=20)
fleet = Grouped(plain.clone({"outliers": "drop", "drift": ResidualDrift(1e6)}), by="sensor")
paths = {
    "plain": Grouped(plain, by="sensor").learn_path(readings, celsius),
    "screened": (screened := fleet.learn_path(readings, celsius, scores=True)),
}

is_clean = ~(is_spike | is_fill) & (minute >= 20)
for name, path in paths.items():
    errors = abs(path.prediction - gain * millivolts)[is_clean]
    print(f"{name}: {np.mean(errors > 0.5):.1%} of the predictions are off by over 0.5 °C")
print(f"{(is_spike | is_fill).sum()} rows were dirty, and {fleet.n_dropped} were set aside")
for row in np.flatnonzero(screened.drift):
    print(f"{minute[row] // 60}:{minute[row] % 60:02} drift in sensor {sensor[row]}")

if len(sys.argv) > 1:
    from matplotlib import pyplot

    rows, hour = sensor == 0, minute / 60
    figure, panel = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    for (name, path), color in zip(paths.items(), ("#d98a2b", "#1f5fa8"), strict=True):
        panel.plot(hour[rows], path.params[rows, 0], color=color, lw=1.5, label=f"{name} fit")
    panel.plot(hour[rows], gain[rows], "k--", lw=1, label="truth")
    aside = hour[rows & screened.outlier]
    panel.scatter(aside, np.full(len(aside), 0.0955), marker="|", color="#555555", label="set aside")
    panel.vlines(hour[rows & screened.drift], 0, 1, color="#c0392b", lw=1, label="drift alarm")
    panel.set(
        xlim=(0, 24), ylim=(0.094, 0.12), xticks=range(0, 25, 4), xlabel="hour", ylabel="gain, °C per mV"
    )
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(sys.argv[1], dpi=110)
