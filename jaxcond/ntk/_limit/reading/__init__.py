"""Reading a traced model, operation by operation, into a graph of wide signals."""
