"""GTFS timetables and GTFS-Realtime vehicle positions, read as logs."""
