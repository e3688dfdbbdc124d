from hypothesis import HealthCheck, settings

# No deadline: the first example of a run may have to wait for a kernel to compile.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
