"""TDM, tree-based deep retrieval: the tree, building and editing it, and beam search."""
