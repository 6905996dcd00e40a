"""What waits to be sent, and the destinations that it goes to."""
