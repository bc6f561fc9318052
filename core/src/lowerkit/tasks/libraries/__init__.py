"""Makes a `Network` of a user's own module, or of one from torchvision, timm or ultralytics.

lowerkit depends on none of these libraries. One is imported only after the user has given an object of it.
"""
