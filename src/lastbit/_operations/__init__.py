"""The table of operations that every framework can run, batch, compile and differentiate."""
