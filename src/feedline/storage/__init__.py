"""Finding, reading, decompressing and indexing files, whatever their format."""
