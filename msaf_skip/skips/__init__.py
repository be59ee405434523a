"""Skip profiles: reading, de-trending and simulating them."""
