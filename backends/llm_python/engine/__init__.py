"""Decides what each step computes: plain Python on plain data."""
