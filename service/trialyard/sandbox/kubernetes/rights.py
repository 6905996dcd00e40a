"""The rights that a worker needs in its namespace, which the Helm chart's Role gives."""

from trialyard.sandbox.kubernetes.client import ClusterClient

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_NEEDED = (
    ("", "pods", "create get list patch delete"),
    ("", "pods/exec", "create get"),
    ("", "pods/log", "get"),
    ("", "resourcequotas", "list"),
    ("networking.k8s.io", "networkpolicies", "create list patch delete"),
    ("coordination.k8s.io", "leases", "create get list patch delete"),
)


async def lacking(client: ClusterClient) -> list[str]:
    """Most would show only in the middle of a trial, and some only of a rare one."""
    found = []
    for group, kind, verbs in _NEEDED:
        if denied := [verb for verb in verbs.split() if not await _may(client, verb, group, kind)]:
            found.append(f"{kind} ({', '.join(denied)})")
    return found


async def _may(client: ClusterClient, verb: str, group: str, kind: str) -> bool:
    resource, _, part = kind.partition("/")
    asked = {"namespace": client.namespace, "verb": verb, "group": group, "resource": resource, "subresource": part}
    review = await client.json(
        "review the worker's rights", "POST", _REVIEWS, {}, {"spec": {"resourceAttributes": asked}}
    )
    return bool(review["status"]["allowed"])
