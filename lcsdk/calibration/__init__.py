"""Selection of the preprocessing recipe, score, precision and threshold."""
