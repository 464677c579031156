"""The three Triton models of the ensemble."""
