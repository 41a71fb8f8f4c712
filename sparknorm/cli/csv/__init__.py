"""Reading CSV files as users save them."""
