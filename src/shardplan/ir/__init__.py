"""Graphs, settings, plans and their files. No torch."""
