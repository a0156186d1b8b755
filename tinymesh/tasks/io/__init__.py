"""Table readers: load files and data frames as Arrow columns, and parse their ids, numbers and times."""
