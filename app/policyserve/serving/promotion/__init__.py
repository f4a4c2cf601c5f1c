"""Move an alias by editing the config that defines it, and move it back."""
