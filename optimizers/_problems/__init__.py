"""What turns one problem into another: bounds, robust losses, units and balanced terms."""
