"""`split="any"`: the reductions that end a parameter's backward formulas reach its sum with nothing rounded."""
