"""Sends final evaluations to webhooks and Gateway hosts."""
