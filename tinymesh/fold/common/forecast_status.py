"""Status codes of forecasts. Codes from `UNKNOWN_ACTOR` on mean that the query has no forecast."""

STATUSES = (
    "ok",
    "timetable_expired",
    "no_history",
    "stale",
    "unknown_node",
    "unknown_actor",
    "unreachable",
    "passed",
    "none_coming",
)
OK, TIMETABLE_EXPIRED, NO_HISTORY, STALE, UNKNOWN_NODE, UNKNOWN_ACTOR, UNREACHABLE, PASSED, NONE_COMING = range(
    len(STATUSES)
)
