"""Running a user's program as a trial."""
