"""The work behind the checkers and commands."""
