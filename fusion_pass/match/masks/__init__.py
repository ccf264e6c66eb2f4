"""The mask algebra: which bands, padding and slopes a mask is made of."""
