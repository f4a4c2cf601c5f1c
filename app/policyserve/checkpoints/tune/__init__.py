"""Ray Tune's experiment and trial folders."""
