"""Data in, `Task` out: the MBTA, Montevideo, and custom tables."""
