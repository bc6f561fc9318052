"""Speech synthesis by VITS, which is also the architecture of MMS's voices."""
