"""Each model as its definition reads, in stock torch, on the weights of Orchestra's own."""
