"""Correctly rounded matrix products. `multiply.py` picks a route, and `route.py` says what all routes share."""
