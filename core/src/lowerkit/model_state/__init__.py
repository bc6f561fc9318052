"""Lets lowerkit call the user's model, and leaves the model and the process as they were."""
