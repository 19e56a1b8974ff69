"""The sweep: cases that are drawn afresh from a seed, so that nobody has tuned for them."""
