"""A job's ranks, the transports between them, and what is built on those: conversions, checks and the random stream."""
