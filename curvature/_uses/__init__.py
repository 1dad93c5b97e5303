"""What operators and their forms are for: error bars and influence."""
