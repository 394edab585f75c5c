"""From a graph and its signatures to programs, by passes from program to program. Nothing here runs them."""
