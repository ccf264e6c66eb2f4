"""The score algebra: what the ops between the two products do to the scores."""
