"""Turns samples into OpenTelemetry spans, and sends them to a collector."""
