"""Arrays in, arrays out: the compiled loops under the tables."""
