"""Sends an evaluation as a signed event, following the Standard Webhooks specification."""

import base64
import hmac
from http import HTTPStatus
from uuid import uuid5

from pydantic_core import to_json

from trialyard.deliveries.client import DestinationClient, PermanentError, TransientError
from trialyard.domain.destinations import Access, Destination, signing_key
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.values import now

_TIMEOUT = 30


async def send_webhook(
    http: DestinationClient, destination: Destination, access: Access, evaluation: Evaluation
) -> None:
    """Post the event. The response's body is never read: it could quote the URL, and any key can read errors."""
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
    answer = await http.request("POST", access.url, headers, body, _TIMEOUT, read=False)
    if answer.status == HTTPStatus.GONE:
        raise PermanentError(f"The receiver answered {answer}, so the destination is disabled", answer.status)
    if not answer.ok:
        raise TransientError(f"The receiver answered {answer}", answer.retry_after)
