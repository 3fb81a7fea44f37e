"""Plans that start a turn at set times, and their runs."""
