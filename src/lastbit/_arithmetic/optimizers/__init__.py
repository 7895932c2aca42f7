"""Each library's update rules, and one element's whole step."""
