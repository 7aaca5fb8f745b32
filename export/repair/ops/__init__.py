"""The repairs. `get_all_repairs` imports every module in this package to register them."""
