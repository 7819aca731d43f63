"""Decides where and when chunks are computed: pools, transport and tuning."""
