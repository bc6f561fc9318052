"""Object detection by DETR and its kin."""
