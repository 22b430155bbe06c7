"""Active learning: selects the images whose objects best cover those of the unlabeled images."""
