"""One file for each operator, and the lazy chunks that flow between them."""
