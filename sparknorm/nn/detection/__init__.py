"""The layers of an SSD object detector."""
