"""Maximum likelihood with an effect for each of very many levels, and no dense matrix in their number."""
