"""Let further devices compute the batches of a test or a prediction, where that changes nothing."""
