"""Reads and checks the user's graph and seeds, and schedules an epoch over them."""
