"""Finding the objects that resemble a few examples in the same image, with the few-shot detector's proposals."""
