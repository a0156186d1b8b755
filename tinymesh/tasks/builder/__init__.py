"""Building a `Task` from events and labeled queries, whatever their source."""
