"""What keeps the files, tokens and pickles of earlier releases opening."""
