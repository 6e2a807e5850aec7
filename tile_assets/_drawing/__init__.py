"""Pictures and pages: graphs, charts and the dataset report."""
