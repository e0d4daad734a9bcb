"""Where a model's weights start from, and what its export holds."""
