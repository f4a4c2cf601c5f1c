"""From the files of a log of any size to its episodes, in bounded memory."""
