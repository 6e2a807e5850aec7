"""`GraphBatches`: whole graphs, each with some of its configs, for a graph neural network."""
