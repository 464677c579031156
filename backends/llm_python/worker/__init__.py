"""One process per rank: the only ones that hold a model or a device."""
