import time

WAIT_SEC = 120


def until(condition, what=None, *, waits=1):
    """Polls state that announces no event, for up to `waits` times WAIT_SEC. Returns the first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < waits * WAIT_SEC, f"gave up waiting for {what or condition}"
        # Ever less often, since many conditions start a program, and would take a core from what they wait for.
        time.sleep(min(0.03 + waited / 8, 0.5))
    return value
