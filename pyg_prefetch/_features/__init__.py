"""Features: the rows of one attribute, by id."""
