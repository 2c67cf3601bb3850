"""Each back end says why it cannot take a problem, or lays it out and packs it."""
