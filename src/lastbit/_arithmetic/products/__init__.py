"""The rules of matrix products: how their axes are arranged, and sums of products with bounds on their errors."""
