"""What the benchmarks and the fault run share."""
