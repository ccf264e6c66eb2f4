"""Models for the tests and benchmarks: graph builders, and real exports kept small."""
