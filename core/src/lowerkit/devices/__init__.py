"""Where programs are verified, tuned and profiled: this host, an emulated Arm core, or a board behind ssh."""
