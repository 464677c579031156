"""What tests and benchmarks share: servers on free ports, tiny checkpoints, and kernels that fail on purpose."""
