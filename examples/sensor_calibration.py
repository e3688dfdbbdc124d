"""Calibrate a sensor against a reference as readings arrive, with prediction intervals and a drift alarm.

Pass a file name to save a picture, which needs the `plot` extra.
"""

import sys
from datetime import datetime, timedelta

import numpy as np

from streamols import ResidualDrift, RollingOLS

# A reading a minute for a day. At 14:00 the sensor is knocked, and from then on reads 15 mV high.
rng = np.random.default_rng(0)
times = [datetime(2026, 6, 1) + timedelta(minutes=minute) for minute in range(1440)]
celsius = 20 + 4 * np.sin(np.arange(1440) / 25) + rng.normal(0, 0.5, 1440)
knocked = np.array([time.hour >= 14 for time in times])
millivolts = 500 + 10 * celsius + 15 * knocked + rng.normal(0, 2, 1440)

model, detector = RollingOLS(window=timedelta(hours=3)), ResidualDrift()
intervals, alarms = [], []
for time, reading, reference in zip(times, millivolts, celsius, strict=True):
    x = {"millivolts": reading}
    intervals.append(model.result().predict_interval_one(x))
    detector.update(model.recursive_residual(x, reference))
    if detector.drift_detected:
        print(f"{time:%H:%M} drift: the calibration starts again")
        alarms.append(time)
        model = model.clone()
    model.learn_one(x, reference, t=time)

errors = celsius - [interval.mean for interval in intervals]
reach = np.array([interval.obs_ci_upper - interval.mean for interval in intervals])
print(f"°C = {model.intercept:.2f} + {model.weights['millivolts']:.4f}·mV, σ = {model.sigma2**0.5:.2f}")
print(f"{np.mean((abs(errors) < reach)[~np.isnan(reach)]):.1%} of the references fell in their 95% intervals")

if len(sys.argv) > 1:
    from matplotlib import dates, pyplot

    figure, panel = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    panel.fill_between(
        times, -reach, reach, color="#1f5fa8", alpha=0.2, lw=0, label="95% prediction interval"
    )
    panel.scatter(times, errors, s=4, color="#1f5fa8", label="reference − prediction")
    panel.vlines(alarms, -2, 2, color="#c0392b", lw=1, label="drift alarm")
    panel.set(ylim=(-2, 2), ylabel="°C")
    panel.xaxis.set_major_formatter(dates.DateFormatter("%H:%M"))
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(sys.argv[1], dpi=110)
