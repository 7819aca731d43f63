"""Times feedline beside other loaders. Start with `python -m benchmarks --help`."""
