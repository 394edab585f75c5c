"""Checkpoints that survive a crash and open under any plan. docs/checkpoints.md has the format."""
