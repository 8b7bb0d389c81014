"""A host's keeper: it starts and kills that host's ranks, and holds the memory that outlasts them."""
