"""What runs when a converted module is called."""
