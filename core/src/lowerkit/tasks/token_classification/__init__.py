"""Token classification, which finds the entities in a text."""
