"""The egress proxy, which runs beside a sandbox. It filters connections and DNS, and relays model calls (`relay/`).

It is copied into a stock Python image together with h11, so it imports no other library and no other part of Trialyard.
"""
