"""The timer, job runner, accuracy checks and report that all benchmarks share."""
