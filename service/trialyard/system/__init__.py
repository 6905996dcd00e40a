"""What the daemon needs of its own machine: child processes and HTTP clients."""
