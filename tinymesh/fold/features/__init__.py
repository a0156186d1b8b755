"""Model inputs: named functions from an event's, a query's or a candidate's context to columns."""
