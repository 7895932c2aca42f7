"""`exact_gradients`: gradients that accumulate exactly, on one rank or many."""
