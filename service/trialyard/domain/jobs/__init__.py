"""What a job asks for, and what is pinned when it is accepted."""
