"""Starts the broker and its client programs, and waits for their output."""
