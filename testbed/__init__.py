"""Machines and networks for the tests and benchmarks, built so that no packet leaves this computer."""
