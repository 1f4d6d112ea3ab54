"""One reader for each format. A reader turns a cursor into the next piece of its file."""
