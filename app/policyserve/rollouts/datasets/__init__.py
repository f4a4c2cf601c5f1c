"""Write a log of steps in a dataset format."""
