"""`make gpu`: all that only a GPU can show, in stages that fit a time budget."""
