"""What a batch says about itself: where its examples are, and what each weighs."""
