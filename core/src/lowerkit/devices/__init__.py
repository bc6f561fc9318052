"""Where programs are verified, tuned and profiled: this host, an emulated Arm core, a board behind ssh, or a phone."""
