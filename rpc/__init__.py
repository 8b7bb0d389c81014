"""What the front and the ranks say to each other, and the sockets that carry it."""
