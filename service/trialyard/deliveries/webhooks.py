"""An evaluation as a signed event, by the Standard Webhooks scheme."""

import base64
import hmac
from http import HTTPStatus
from uuid import uuid5

from pydantic_core import to_json

from trialyard.deliveries.outgoing import Outgoing, RefusedError, UndeliveredError
from trialyard.domain.destinations import Access, Destination, signing_key
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.values import now

_BUDGET = 30


async def send_webhook(outgoing: Outgoing, destination: Destination, access: Access, evaluation: Evaluation) -> None:
    """The answer's body is never read: it could repeat the URL, and errors are shown to any key."""
    event = {"type": f"evaluation.{evaluation.state}", "timestamp": evaluation.finished_at, "data": evaluation}
    body = to_json(event, inf_nan_mode="null")
    event_id, timestamp = f"msg_{uuid5(destination.id, str(evaluation.id)).hex}", str(int(now().timestamp()))
    signed = f"{event_id}.{timestamp}.".encode() + body
    signatures = [hmac.digest(signing_key(secret), signed, "sha256") for secret in access.signing_secrets()]
    headers = {
        "Content-Type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": " ".join(f"v1,{base64.b64encode(signature).decode()}" for signature in signatures),
    }
    answer = await outgoing.request("POST", access.url, headers, body, _BUDGET, read=False)
    if answer.status == HTTPStatus.GONE:
        raise RefusedError(f"The receiver answered {answer}, so the destination is disabled", answer.status)
    if not answer.ok:
        raise UndeliveredError(f"The receiver answered {answer}", answer.retry_after)
