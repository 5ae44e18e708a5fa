"""What the server, its clients and the user's code say to each other."""
