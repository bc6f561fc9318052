"""Lets lowerkit call the user's model, and gives it back as it was."""
