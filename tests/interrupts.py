"""Interrupting an action at each call that it makes, or each line that it runs."""

import itertools
import sys


def assert_whole_after_any_interrupt(fresh, act, step=1, at="call", outcome=None, others=()):
    """`act` leaves a model from `fresh` as it was, as it would be at the end, or like one of the `others`.

    Models are compared by their bytes, or else by `outcome`.
    """
    outcome = outcome or (lambda model: model.to_bytes())
    act(finished := fresh())
    allowed = set(map(outcome, [fresh(), finished, *others]))
    for events in itertools.count(0, step):
        countdown, victim = iter(range(events)), fresh()

        def interrupt(frame, event, argument, countdown=countdown):
            if "streamols" not in frame.f_globals.get("__name__", ""):
                return None
            if event == at and next(countdown, None) is None:
                raise KeyboardInterrupt
            return interrupt if at == "line" else None

        sys.settrace(interrupt)
        try:
            act(victim)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert outcome(victim) in allowed, events
    assert events > (20 if at == "call" else 0)
