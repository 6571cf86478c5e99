"""`sparrow train`. The demo and the benchmarks use its policy and losses too."""
