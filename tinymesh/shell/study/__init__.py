"""Running a study or a backtest, and writing its results."""
