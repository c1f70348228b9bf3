"""Running a leaf on stand-ins, and remembering what it read."""
