"""Feeds training loops."""
