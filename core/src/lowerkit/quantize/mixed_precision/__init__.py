"""Mixed precision: finds the sensitive layers, and gives them a higher precision than the mode's."""
