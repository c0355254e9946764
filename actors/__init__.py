"""The rollout actor and its engines."""
