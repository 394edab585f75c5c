"""This process and its machine: devices, memory, the collector and lines of source."""
