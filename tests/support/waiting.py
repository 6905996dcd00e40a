import time

WAIT_SEC = 120


def until(condition, what=None):
    """For state that announces no event. Returns the first true value."""
    deadline = time.monotonic() + WAIT_SEC
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.05)
    return value
