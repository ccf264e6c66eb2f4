"""What the targets of every format share."""
