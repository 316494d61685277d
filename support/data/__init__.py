"""From a user's images or arrays to the batches of a training loop."""
