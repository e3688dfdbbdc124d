"""A live fit: watch the coefficients and the error variance settle as polls arrive."""

import numpy as np
from river import datasets

from streamols import OLS

model = OLS()  # no scaler: the fit is exact, even with a date in the hundreds of thousands as a feature
rows = list(datasets.TrumpApproval())

print(f"{'rows':>5} {'β̂ gallup':>11} {'β̂ ipsos':>10} {'σ̂²':>9}")
for count, (polls, approval) in enumerate(rows, start=1):
    model.learn_one(polls, approval)
    if count % 100 == 0:
        print(f"{count:5} {model.weights['gallup']:10.4f} {model.weights['ipsos']:9.4f} {model.sigma2:8.4f}")

print(model.result().summary())

X = np.array([[polls[name] for name in model.weights] for polls, _ in rows])
y = np.array([approval for _, approval in rows])
slopes, (rss,), *_ = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())
np.testing.assert_allclose(list(model.weights.values()), slopes, rtol=1e-10)
np.testing.assert_allclose(model.sigma2, rss / (len(y) - X.shape[1] - 1), rtol=1e-10)
print("The live fit agrees with numpy's batch fit.")
