"""The techniques that make rounding lose less on calibration data: SmoothQuant, AWQ, GPTQ and bias correction."""
