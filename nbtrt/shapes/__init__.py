"""Input shapes: their spellings, their ranges and arithmetic over them."""
