"""Keys whose rows differ in length: a ring of elements for each, and who goes when one is full."""
