"""Finding bad values in compiled code, and raising errors that name them."""
