"""Speed and memory benchmarks for JAX's default device. Run `python -m benchmarks`."""
