"""How often each id occurs."""
