"""API keys, dashboard sessions and encrypted secrets."""
