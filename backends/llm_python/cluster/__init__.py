"""What runs under Ray: the driver that places groups, and the actor that starts a worker on its node."""
