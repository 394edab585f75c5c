"""From the torch calls that a forward makes to a tape, and from a tape to a graph of its forward and backward."""
