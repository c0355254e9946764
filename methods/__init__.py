"""Remedies for problems that are too easy, too hard, or solved in only one way."""
