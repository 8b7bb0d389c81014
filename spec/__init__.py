"""Plain data and arithmetic that the front and the ranks share."""
