"""Runs an agent that is a Python class written for Harbor. `trialyard.harbor_driver` is the other half."""
