"""The few-shot detector: SAM proposes masks, and small networks that are fitted in seconds rank them."""
