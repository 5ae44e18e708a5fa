"""Where the rows of a table live when they are not on the device."""
