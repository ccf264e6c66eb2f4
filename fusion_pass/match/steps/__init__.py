"""Takes into a site what comes before its attention: the cache, and the rotation."""
