"""Runs one attempt, step by step. Knows no SQL and no Docker.

Start with `phases`, which has the steps of each phase. `attempt` calls the phases in order and turns their results into
an outcome, with `blame` and `control` for results that are in doubt. `actions` gives each step its inputs and records
what it returns. The work itself is in `steps` and `drivers`, and `plan` works out beforehand what is to run.
"""
