"""The egress proxy and model relay that runs beside a sandbox.

It is copied into a stock Python image together with h11, so it imports nothing else of Trialyard's.
"""
