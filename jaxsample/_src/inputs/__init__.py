"""Reading arguments in whatever form users hold them."""
