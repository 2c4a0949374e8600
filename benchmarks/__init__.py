"""Speed, measured beside a peer. docs/benchmarks.md has the commands and the figures."""
