"""The sampling algorithms, one file each, and the loader classes that offer them."""
