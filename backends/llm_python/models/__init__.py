"""One decoder, the families that it runs, and their checkpoints."""
