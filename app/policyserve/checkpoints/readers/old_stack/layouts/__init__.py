"""The folder layouts of earlier releases, each read into the same contents."""
