"""Does inside a program what a checkpoint's tokenizer, image processor or feature extractor asks for."""
