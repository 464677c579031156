"""The Bulkhead backend: all that runs inside tritonserver or under it."""
