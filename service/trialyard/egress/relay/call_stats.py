"""How the provider has treated an agent's calls. The worker tells a fault from this."""

from .failures import CallFailure, FailureCause


class CallStatsRecorder:
    def __init__(self) -> None:
        self._failing_since: float | None = None
        self._lost = 0.0
        self._refusal: str | None = None
        self.failure: CallFailure | None = None
        self.successes = 0
        self.calls = 0
        self.answers = 0

    def record(self, began: float, failure: CallFailure | None) -> None:
        """A refusal is the model's answer, whether it comes as a success or as an error."""
        if failure and failure.cause is not FailureCause.REFUSAL:
            self.failure, self._refusal = failure, None
            if self._failing_since is None and failure.passes:
                self._failing_since = began
            return
        if self._failing_since is not None:
            self._lost += max(began - self._failing_since, 0)
        self._failing_since = self.failure = None
        self._refusal = failure.message if failure else None
        self.successes += 1

    def report(self, at: float) -> dict[str, object]:
        return {
            "calls": self.calls,
            "answers": self.answers,
            "succeeded": self.successes,
            "last_failure": self.failure and _describe(self.failure),
            "last_refusal": self._refusal,
            "lost_sec": self._lost + (max(at - self._failing_since, 0) if self._failing_since is not None else 0),
        }

    @staticmethod
    def checked(failure: CallFailure | None) -> dict[str, object]:
        """What the trivial call's ending changes in the report. Its failure counts if it says whether to retry."""
        is_telling = failure and (failure.passes or failure.limit or failure.cause is FailureCause.KEY)
        return {"refuses_everything": failure is not None} | (
            {"last_failure": _describe(failure)} if failure and is_telling else {}
        )


def _describe(failure: CallFailure) -> dict[str, object]:
    return {
        "status": failure.status,
        "message": failure.message,
        "limit": failure.limit,
        "retry_after_sec": failure.retry_after,
        "key_refused": failure.cause is FailureCause.KEY,
    }
