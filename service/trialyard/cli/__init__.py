"""The `trialyard` program: `commands/` has the commands, and the modules beside it have what they share."""
