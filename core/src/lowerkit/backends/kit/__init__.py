"""Building blocks for backends, which get them from `lowerkit.plugin`. No other part of the core uses them."""
