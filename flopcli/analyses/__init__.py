"""Questions answered from counts and their operator lists."""
