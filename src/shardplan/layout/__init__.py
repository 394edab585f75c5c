"""Meshes, layouts, the routes between them, and the rules that give ops their signatures. No torch."""
