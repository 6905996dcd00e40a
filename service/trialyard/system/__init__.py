"""What the daemon needs of its own machine: child processes, HTTP clients and retries."""
