"""Key files as Google writes them."""

from functools import cache

from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

USER = {
    "type": "authorized_user",
    "client_id": "1234.apps.googleusercontent.com",
    "client_secret": "the-clients-secret",
    "refresh_token": "1//the-refresh-token",
    "quota_project_id": "users-project",
}


@cache
def private_key():
    return rsa.generate_private_key(65537, 2048)


def service_account(**changes):
    return {
        "type": "service_account",
        "project_id": "keys-project",
        "private_key": private_key().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
        "client_email": "evals@keys-project.iam.gserviceaccount.com",
        "token_uri": "https://oauth2.googleapis.com/token",
    } | changes
