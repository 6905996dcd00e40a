"""Which files of a job folder an import reads, and which of those it keeps."""

import re

MARKERS = ("config.json", "result.json", "lock.json")
OWN_RECORD = "trialyard.json"
TRIAL_PARTS = ("agent", "verifier", "artifacts", "steps", "user-agent")

_KEPT = (
    r"exception\.txt|agent/(trajectory[^/]*\.json|oracle\.txt)"
    r"|verifier/(reward\.(json|txt)|(state|ctrf|reward-details)\.json|test-std(out|err)\.txt)"
)
_SESSION = r"agent/(sessions/projects/.+\.jsonl|claude-code\.txt)"

KEPT = re.compile(rf"(steps/[^/]+/)?({_KEPT})")
"""From a trial's folder."""
CLAUDE_LOG = re.compile(rf"(?P<stage>(steps/[^/]+/)?){_SESSION}")
EXIT_CODE_FILE = "agent/exit-code.txt"
LOG_END_BYTES = 64 * 1024
AGENT_LOG = re.compile(r"(?P<stage>(steps/[^/]+/)?)agent/[^/]+\.txt")
"""Its end says how the agent's run ended."""
_READ_WHOLE = re.compile(rf"/((config|result|lock|trialyard)\.json|{_KEPT}|{_SESSION})$")
_END_READ = re.compile(r"/agent/[^/]+\.txt$")


def is_read(path: str) -> bool:
    """From anywhere above the job's folder."""
    return is_read_whole(path) or _END_READ.search(f"/{path}") is not None


def is_read_whole(path: str) -> bool:
    return _READ_WHOLE.search(f"/{path}") is not None
