"""Agents' own logs as ATIF trajectories, and what can be counted in them."""

from trialyard.formats.transcripts.atif import Trajectory
from trialyard.formats.transcripts.reading import read_transcript
from trialyard.formats.transcripts.steps import to_bytes, to_chunks
from trialyard.formats.transcripts.summary import claimed_usage, summarize

__all__ = ["Trajectory", "claimed_usage", "read_transcript", "summarize", "to_bytes", "to_chunks"]
