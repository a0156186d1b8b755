"""Array operations, errors and constants that the whole core uses."""
