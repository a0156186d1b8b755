"""The MBTA next-headway task. MassDOT provides the data."""
