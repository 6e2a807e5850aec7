"""Pictures of graphs, charts, and the page that profiles an output."""
