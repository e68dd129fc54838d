"""One script for each question. Each measures qinfer beside a peer in the same run; see docs/benchmarks.md."""
