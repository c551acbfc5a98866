"""Reading the data that other libraries wrote, and writing Minari datasets."""
