"""Timers, result rows and a prepared site, shared by the benchmarks."""
