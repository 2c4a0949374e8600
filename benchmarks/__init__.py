"""This package measures Kobento's speed beside its peers. docs/benchmarks.md has the commands and the figures."""
