"""The reproducible mode. `operators/` fills its table, and the modules here put torch's calls through that table."""
