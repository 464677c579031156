"""Keeps a group of workers alive, and the open requests safe from its deaths."""
