"""Interrupting an action at each call that it makes."""

import itertools
import sys


def assert_whole_after_any_interrupt(fresh, act, step=1):
    """`act` leaves a model from `fresh` as it was, or as it would be at the end."""
    act(finished := fresh())
    allowed = {fresh().to_bytes(), finished.to_bytes()}
    for calls in itertools.count(0, step):
        countdown, victim = iter(range(calls)), fresh()

        def interrupt(frame, event, argument, countdown=countdown):
            if "streamols" in frame.f_globals.get("__name__", "") and next(countdown, None) is None:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            act(victim)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert victim.to_bytes() in allowed, calls
    assert calls > 20
