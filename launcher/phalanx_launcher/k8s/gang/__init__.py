"""The gang controller: it holds the pods of a gang until all of them fit, and then pins each to a node."""
