"""Each operator beside its equivalent in Grain or torchdata, on small and on large elements."""
