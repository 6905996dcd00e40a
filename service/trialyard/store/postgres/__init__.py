"""Connections, notifications, locks and migrations."""
