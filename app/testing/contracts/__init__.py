"""What every implementation of a family must do. Subclass a contract in a test file, as `TestSomething`."""
