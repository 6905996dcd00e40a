"""Signs a request to Bedrock with AWS Signature Version 4."""

import hashlib
import hmac
import time
from urllib.parse import SplitResult, quote

from ..wire import Headers

_ALGORITHM = "AWS4-HMAC-SHA256"


def sign(
    method: bytes, url: SplitResult, body: bytes, region: str, key_id: str, secret: str, session_token: str = ""
) -> Headers:
    """Return the headers that authorize a request. `url` has no query."""
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    added = {"x-amz-date": moment} | ({"x-amz-security-token": session_token} if session_token else {})
    signed = {"host": url.netloc} | added
    names, scope = ";".join(signed), f"{moment[:8]}/{region}/bedrock/aws4_request"
    lines = "".join(f"{name}:{value}\n" for name, value in signed.items())
    # Every service but S3 wants the path escaped a second time.
    canonical = "\n".join([method.decode(), quote(url.path), "", lines, names, hashlib.sha256(body).hexdigest()])
    statement = "\n".join([_ALGORITHM, moment, scope, hashlib.sha256(canonical.encode()).hexdigest()])
    digest = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), statement):
        digest = hmac.digest(digest, part.encode(), "sha256")
    authorization = f"{_ALGORITHM} Credential={key_id}/{scope}, SignedHeaders={names}, Signature={digest.hex()}"
    return [(name.encode(), value.encode()) for name, value in (added | {"authorization": authorization}).items()]
