"""The model relay: it adds the real key to an agent's model calls, meters them and enforces the spend limit."""
