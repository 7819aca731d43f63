"""Turns what users ask for into stages, or refuses it with the remedy."""
